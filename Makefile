# `make demo` needs Rust and a C++ compiler. The other targets also need Python, and install their
# own tools into .venv. Only `make install` writes outside this folder and the package caches.

PYTHON ?= python3
BIN := .venv/bin
BUILD := target/cpp
LIBRARY := $(BUILD)/librowfeed.so.1
HEADERS := $(wildcard include/*.h include/*.hpp include/rowfeed/*.hpp)
WARNINGS := -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror
COMPILE := $(CXX) -std=c++11 $(WARNINGS) -Iinclude -pthread
LINK := -L$(BUILD) -lrowfeed -Wl,-rpath,'$$ORIGIN'
SANITIZE := -g -fsanitize=address,undefined -fno-sanitize-recover=all
CPP_TESTS := $(patsubst cpp_tests/%.cpp,$(BUILD)/%.o,$(wildcard cpp_tests/*_test.cpp))
CPP_SOURCES := $(wildcard cpp_tests/*.c cpp_tests/*.cpp cpp_tests/*/*.cpp examples/*.cpp \
	tests/install/consumer/*.c* tests/frozen/*/*.c*)
TORCH_SOURCES := $(wildcard examples/torch_extension/*.cpp tests/python/*.cpp)
TEST_HEADERS := $(wildcard cpp_tests/*.hpp cpp_tests/*/*.hpp)
CPP_FORMATTED := $(CPP_SOURCES) $(TORCH_SOURCES) $(TEST_HEADERS) $(filter-out %/rowfeed.h,$(HEADERS)) \
	$(wildcard kernels/*.cu* tests/cuda_sim/kernels/*.cu*)
# The tests' Open MPI is the wheel in .venv.
MPI_INCLUDES := -isystem .venv/include -DOMPI_SKIP_MPICXX
MPI_LINK := -L.venv/lib -lmpi -Wl,-rpath,'$$ORIGIN/../../.venv/lib'

.PHONY: library header proto test-proto python demo check test test-rust test-cpp test-python format bench FORCE
.PHONY: lint lint-rust lint-python lint-cpp
.PHONY: sanitized test-misuse test-races fuzz soak
.PHONY: test-mpi test-nccl simulator kernels test-gpu gpu-bundle rehearse-gpu-bundle

library: $(LIBRARY)

# Cargo knows when to rebuild. This is maturin's command, so that pip reuses the build. The copy
# carries the library's SONAME.
$(LIBRARY): FORCE
	cargo rustc --release --locked -p rowfeed --lib --crate-type cdylib
	@mkdir -p $(BUILD)
	@cmp -s target/release/librowfeed.so $@ || install target/release/librowfeed.so $@
	@ln -sf librowfeed.so.1 $(BUILD)/librowfeed.so

# These reach the script through the environment, so that a path is never read as shell or make.
# Under sudo there may be no cargo, and the library that is already built is installed.
PREFIX ?= /usr/local
LIBDIR ?= lib
.PHONY: install test-install test-packaging test-packaging-slow test-oldest-torch
unexport PREFIX LIBDIR DESTDIR
install: export ROWFEED_PREFIX := $(value PREFIX)
install: export ROWFEED_LIBDIR := $(value LIBDIR)
install: export ROWFEED_DESTDIR := $(value DESTDIR)
install: $(if $(shell command -v cargo),$(LIBRARY))
	@sh install/install.sh $(LIBRARY)

header:
	ROWFEED_WRITE_HEADER=1 cargo test -p rowfeed --test header $(INSPECTING) header_is_current

proto:
	ROWFEED_WRITE_PROTO=1 cargo test -p proto-check

test-proto:
	cargo clippy --locked -p proto-check --all-targets -- -D warnings
	cargo test --locked -p proto-check

.venv/.dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --group dev
	@touch $@

.venv/.bench: .venv/.dev
	$(BIN)/python -m pip install --quiet --group bench
	@touch $@

python: .venv/.dev | $(LIBRARY)
	PATH="$$PWD/$(BIN):$$PATH" $(BIN)/python -m pip install --quiet --no-build-isolation --no-deps .

# DATA reaches the program through the environment, so that a path is never read as shell or make.
demo: export ROWFEED_DATA := $(value DATA)
demo: $(BUILD)/demo
	@$(BUILD)/demo $${ROWFEED_DATA:+"$$ROWFEED_DATA"}
unexport DATA

$(BUILD)/demo: examples/demo.cpp $(HEADERS) | $(LIBRARY)
	$(COMPILE) -O2 $< -o $@ $(LINK)

# Most targets use one core, and tests often wait, so three run at a time. Cargo and the tests must
# not see make's job server.
TOGETHER := -j3 --output-sync=target --no-print-directory MAKEFLAGS= MFLAGS=

# It needs no optimised build, so it is quick after a change too.
check:
	$(MAKE) $(TOGETHER) test-rust lint

# The longest come first. The last two build from the library's files, so they run alone.
test:
	$(MAKE) $(TOGETHER) test-rust test-python test-misuse test-gpu lint test-cpp test-nccl test-mpi \
		test-proto docs
	$(MAKE) -j1 --assume-old=python test-install test-packaging

# The tests in tests/ only inspect the library, and the examples are small. So for those it is
# compiled without optimising.
INSPECTING := --config profile.dev.package.rowfeed.opt-level=0
test-rust:
	cargo test --locked -p rowfeed --lib
	cargo test --locked -p rowfeed --doc $(INSPECTING)
	cargo run --locked -p rowfeed --example demo $(INSPECTING) -- tests/data/tables/plain.npy
	cargo test --locked -p rowfeed --test '*' $(INSPECTING)
	cargo test --locked -p cuda-sim

$(BUILD)/%.o: cpp_tests/%.cpp cpp_tests/check.hpp $(HEADERS) | $(LIBRARY)
	$(COMPILE) $(SANITIZE) -c $< -o $@

$(BUILD)/linked: $(BUILD)/main.o $(CPP_TESTS)
	$(COMPILE) $(SANITIZE) $^ -o $@ $(LINK)

$(BUILD)/dlopened: cpp_tests/dlopened.c $(HEADERS) | $(LIBRARY)
	$(CC) -std=c99 $(WARNINGS) -Iinclude $(SANITIZE) $< -o $@ -ldl

$(BUILD)/no_exceptions: cpp_tests/dlopened.c $(HEADERS) | $(LIBRARY)
	$(COMPILE) -fno-exceptions -fno-rtti $(SANITIZE) -xc++ $< -o $@ -ldl

$(BUILD)/unlinked: cpp_tests/unlinked.cpp $(BUILD)/main.o $(HEADERS)
	$(COMPILE) -std=c++20 $(SANITIZE) $< $(BUILD)/main.o -o $@ -ldl

test-cpp: export ASAN_OPTIONS := detect_leaks=1
test-cpp: $(BUILD)/linked $(BUILD)/dlopened $(BUILD)/no_exceptions $(BUILD)/unlinked $(BUILD)/demo
	$(BUILD)/linked
	$(BUILD)/dlopened $(LIBRARY)
	$(BUILD)/no_exceptions $(LIBRARY)
	ROWFEED_TEST_LIBRARY=$(LIBRARY) $(BUILD)/unlinked
	$(BUILD)/demo

# The library itself is instrumented here. A stable compiler does that only with RUSTC_BOOTSTRAP.
sanitized:
	RUSTC_BOOTSTRAP=1 cargo rustc --locked -p rowfeed --lib --crate-type cdylib \
		--target-dir target/sanitized --profile sanitized -- -Zsanitizer=address -Zexternal-clangrt \
		-Cunsafe-allow-abi-mismatch=sanitizer
	@ln -sf sanitized/librowfeed.so target/sanitized/librowfeed.so.1

$(BUILD)/misuse/%.o: cpp_tests/misuse/%.cpp $(wildcard cpp_tests/*.hpp cpp_tests/misuse/*.hpp) $(HEADERS)
	@mkdir -p $(@D)
	$(COMPILE) -std=c++17 -c $< -o $@

test-misuse: sanitized simulator $(BUILD)/misuse/probes.o $(BUILD)/misuse/orders.o
	$(COMPILE) $(SANITIZE) cpp_tests/main.cpp $(filter %.o,$^) target/sanitized/librowfeed.so.1 \
		-o $(BUILD)/misuse/run
	LD_LIBRARY_PATH=target/sanitized:target/simulated:target/simulated/nccl $(BUILD)/misuse/run

# The C++ tests under ThreadSanitizer. It must see the standard library's locks too, so that is
# compiled again, which takes `rustup component add rust-src`. The runtime is Rust's own.
HOST = $(shell rustc --print host-tuple)
RACES := target/races
TSAN_RUNTIME = $(wildcard $(shell rustc --print target-libdir)/librustc-*_rt.tsan.a)
test-races: export TSAN_OPTIONS := die_after_fork=0 suppressions=cpp_tests/races.supp
test-races:
	RUSTC_BOOTSTRAP=1 RUSTFLAGS='-Zsanitizer=thread -Zexternal-clangrt' cargo rustc --locked \
		-p rowfeed --lib --crate-type cdylib -Zbuild-std --target $(HOST) --target-dir $(RACES) \
		--profile sanitized
	@ln -sf $(HOST)/sanitized/librowfeed.so $(RACES)/librowfeed.so.1
	$(MAKE) $(RACES)/run
	LD_LIBRARY_PATH=$(RACES) $(RACES)/run

$(RACES)/%.o: cpp_tests/%.cpp cpp_tests/check.hpp $(HEADERS)
	$(COMPILE) -g -fsanitize=thread -c $< -o $@

$(RACES)/run: $(RACES)/main.o $(CPP_TESTS:$(BUILD)/%=$(RACES)/%)
	$(COMPILE) $^ $(RACES)/librowfeed.so.1 -o $@ -rdynamic -ldl \
		-Wl,--whole-archive $(TSAN_RUNTIME) -Wl,--no-whole-archive

FUZZ_SECONDS ?= 300
fuzz: python
	tests/fuzz $(FUZZ_SECONDS) $(FUZZ)
	$(BIN)/python tests/python/fuzz_formats.py $(FUZZ_SECONDS) $(FUZZ)

SOAK_SECONDS ?= 600
soak: python
	$(BIN)/python tests/python/soak.py $(SOAK_SECONDS)

# The example, for the MPI that is on the PATH. That may be another one each time.
$(BUILD)/kmeans_mpi: examples/kmeans_mpi.cpp FORCE | $(LIBRARY)
	mpicxx -std=c++11 -O2 -Iinclude -DOMPI_SKIP_MPICXX $< -o $@ $(LINK)

$(BUILD)/mpi_ranks: cpp_tests/mpi_ranks.cpp cpp_tests/check.hpp $(HEADERS) .venv/.dev | $(LIBRARY)
	$(COMPILE) $(MPI_INCLUDES) $(SANITIZE) $< -o $@ $(LINK) $(MPI_LINK)

$(BUILD)/mpi_large: cpp_tests/mpi_large.c $(HEADERS) .venv/.dev | $(LIBRARY)
	$(CC) -std=c99 $(WARNINGS) -Iinclude $(MPI_INCLUDES) $< -o $@ $(LINK) $(MPI_LINK)

# Open MPI leaks. tests/python/test_mpi.py runs the example.
test-mpi: export ASAN_OPTIONS := detect_leaks=0
test-mpi: $(BUILD)/mpi_ranks $(BUILD)/mpi_large
	$(COMPILE) $(MPI_INCLUDES) -fsyntax-only examples/kmeans_mpi.cpp
	tests/mpirun -n 3 $(BUILD)/mpi_ranks
	tests/mpirun -n 2 $(BUILD)/mpi_large

# In parts, by the first letter of a file's subject, so that `make -j` runs them side by side.
PYTHON_PARTS := $(addprefix test-python-,a-b c-h i-o p-r)
.PHONY: $(PYTHON_PARTS) test-python-rest
test-python: $(PYTHON_PARTS) test-python-rest
$(PYTHON_PARTS): test-python-%: python
	$(BIN)/python -m pytest tests/python/test_[$*]*.py
test-python-rest: python
	$(BIN)/python -m pytest --ignore-glob='tests/python/test_[a-r]*.py'

test-install: .venv/.dev $(LIBRARY)
	$(BIN)/python -m pytest --confcutdir tests/install tests/install/test_cpp.py

# The wheel reuses the build of `make python`. Each slow test compiles the crate from another copy.
test-packaging: python
	$(BIN)/python -m pytest --confcutdir tests/install tests/install/test_wheel.py

test-packaging-slow: .venv/.dev
	$(BIN)/python -m pytest --confcutdir tests/install --timeout 3600 tests/install/test_sources.py

# It downloads that PyTorch, with its CUDA libraries.
test-oldest-torch: python
	$(BIN)/python -m pytest --confcutdir tests/install --timeout 3600 tests/install/test_oldest_torch.py

# The simulated driver, under the real one's name.
simulator:
	cargo build --locked -p cuda-sim
	@mkdir -p target/simulated
	@ln -sf ../debug/libcuda_sim.so target/simulated/libcuda.so.1
	@mkdir -p target/simulated/nccl && ln -sf ../libcuda.so.1 target/simulated/nccl/libnccl.so.2

$(BUILD)/gpu: $(BUILD)/main.o $(BUILD)/gpu.o
	$(COMPILE) $(SANITIZE) $^ -o $@ $(LINK) -ldl

kernels: .venv/.dev
	$(BIN)/python kernels/build.py

$(BUILD)/nccl_ranks: cpp_tests/nccl_ranks.cpp cpp_tests/check.hpp $(HEADERS) | $(LIBRARY)
	$(COMPILE) $< -o $@ $(LINK)

# The simulated NCCL passes its messages as files.
test-nccl: simulator $(BUILD)/nccl_ranks
	rm -rf target/nccl-messages && mkdir target/nccl-messages
	TMPDIR=target/nccl-messages LD_LIBRARY_PATH=target/simulated:target/simulated/nccl $(BUILD)/nccl_ranks

BUNDLE := dist/gpu-bundle
# These need the sources, the docs or compilers, which the bundle lacks.
UNBUNDLED := tests/gpu/test_manual.py tests/gpu/test_bundle.py $(wildcard tests/gpu/test_*declarations.py)
BUNDLED := pyproject.toml src/cuda/driver.rs tests/conftest.py tests/gpu/README.md \
	$(wildcard examples/torch_extension/*.cpp examples/torch_extension/*.py) \
	$(filter-out $(UNBUNDLED) tests/gpu/bundle/run.py tests/python/test_%, \
	$(wildcard benches/*.py tests/gpu/*.py tests/gpu/bundle/*.py tests/python/*.py))

# On their own, so that the other tests see a machine without a driver. The bundle's tests run
# from a copy of its files, so that they cannot come to need one that it lacks.
test-gpu: export ROWFEED_TEST_GPU ?= $(CURDIR)/target/simulated
test-gpu: python simulator $(BUILD)/gpu
	LD_LIBRARY_PATH=target/simulated $(BUILD)/gpu
	$(BIN)/python kernels/build.py --check
	$(BIN)/python -m pytest $(UNBUNDLED)
	rm -rf target/bundled && mkdir target/bundled && cp --parents $(BUNDLED) target/bundled
	$(BIN)/python -m pytest --collect-only -qq target/bundled/tests/gpu/with_*.py
	$(BIN)/python -m pytest target/bundled/tests/gpu

# One folder for a machine with a GPU, Python 3.12 and PyTorch, but no Rust and no network.
gpu-bundle: .venv/.dev
	rm -rf $(BUNDLE)
	PATH="$$PWD/$(BIN):$$PATH" $(BIN)/python -m pip wheel --quiet --no-build-isolation --no-deps \
		--wheel-dir $(BUNDLE)/wheels .
	$(BIN)/python -m pip download --quiet --dest $(BUNDLE)/wheels --only-binary=:all: \
		--python-version 3.12 --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		cffi ml_dtypes numpy pytest pytest-timeout tqdm
	cp --parents $(BUNDLED) $(BUNDLE)
	cp tests/gpu/bundle/run.py $(BUNDLE)
	@test "$$(du -sm $(BUNDLE) | cut -f1)" -lt 40 || { echo "$(BUNDLE) is over 40 MiB" >&2; false; }
	@echo "Copy $(BUNDLE) to that machine, and run: python3 gpu-bundle/run.py --logs logs"

rehearse-gpu-bundle: gpu-bundle simulator
	$(BIN)/python $(BUNDLE)/run.py --rehearse target/simulated

SITE := target/site
.PHONY: docs docs-site docs-rust
docs: docs-site docs-rust
	cp -r target/doc $(SITE)/rust
	@test -f $(SITE)/rust/rowfeed/index.html
	@echo "Open $(SITE)/index.html"

# It fails on a broken link or an undocumented public name. It starts afresh, since Sphinx would not
# repeat a warning about a page that has not changed.
docs-site: python
	rm -rf $(SITE) $(SITE)-source && mkdir -p $(SITE)-source
	$(BIN)/python -m sphinx --quiet --fail-on-warning --conf-dir docs/site \
		--doctree-dir $(SITE)-source/.doctrees $(SITE)-source $(SITE)

docs-rust:
	RUSTDOCFLAGS='-D warnings -D missing_docs' cargo doc --locked --no-deps -p rowfeed

lint: lint-rust lint-python lint-cpp

lint-rust:
	cargo fmt --all --check
	cargo clippy --all-targets --locked -- -D warnings
	cargo clippy -p rowfeed --no-default-features --locked -- -D warnings

lint-python: .venv/.dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/python -m mypy

# clang-tidy takes seconds for each file, so a stamp says that the file has passed as it is.
TIDY := target/tidy
lint-cpp: .venv/.dev $(patsubst %,$(TIDY)/%.ok,$(CPP_SOURCES) $(TORCH_SOURCES))
	$(BIN)/clang-format --dry-run --Werror $(CPP_FORMATTED)

$(TIDY)/%.ok: TIDY_FLAGS = $(MPI_INCLUDES)
$(TIDY)/cpp_tests/unlinked.cpp.ok: TIDY_FLAGS = -std=c++20
$(TORCH_SOURCES:%=$(TIDY)/%.ok): TIDY_FLAGS = -std=c++20 \
	-isystem .venv/lib/python*/site-packages/torch/include
$(TIDY)/%.ok: % $(HEADERS) $(TEST_HEADERS) .clang-tidy .venv/.dev
	$(BIN)/clang-tidy --quiet $< -- -Iinclude $(TIDY_FLAGS)
	@mkdir -p $(@D) && touch $@

format: .venv/.dev
	cargo fmt --all
	$(BIN)/ruff check --quiet --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_FORMATTED)

bench: python .venv/.bench
	$(BIN)/python -m benches $(BENCH)
