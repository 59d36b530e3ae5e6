"""Each guide does what it says, and a guide that does not is noticed."""

import pytest
from guides import GUIDES, run_guide

PAGE = """
```sh
pip install nothing && false
```

Save this as `score.txt`:

```csv
0.95
```

```python
word = "accuracy"
```

```sh
cp score.txt copy.txt
```

```python
print(word, open("copy.txt").read())
```

```text
accuracy 0.96
```
"""


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_reader_gets_what_the_guide_shows(page, tmp_path):
    assert run_guide(page, tmp_path)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("cp score.txt", "cp absent.txt", "absent.txt"),
        ("0.95", "0.50", "accuracy 0.50"),
        ("accuracy 0.96", "loss 0.96", "shows 'loss 0.96'"),
        ("Save this as", "This is", "never run"),
    ],
)
def test_a_wrong_guide_fails(right, wrong, message, tmp_path):
    page = tmp_path / "guide.md"
    page.write_text(PAGE)
    assert run_guide(page, tmp_path).strip() == "accuracy 0.95"
    page.write_text(PAGE.replace(right, wrong))
    with pytest.raises(AssertionError, match=message):
        run_guide(page, tmp_path)
