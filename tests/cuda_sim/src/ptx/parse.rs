//! The structure of a module: declarations, kernels, labels and operands.

use std::collections::HashMap;

use super::decode::{Operand, decode};
use super::tokens::{Parsed, Tokens};
use super::{DYNAMIC_SHARED, Instruction, Kernel, Operation, Register, SINK, SPECIAL, Space, Type};

#[derive(Clone, Copy)]
enum Symbol {
    Register(Register),
    Address(u64),
    /// Static shared memory, which gets its address when a kernel first names it.
    Shared(VariableLayout),
}

#[derive(Clone, Copy)]
struct VariableLayout {
    element: usize,
    size: usize,
    align: usize,
}

impl VariableLayout {
    /// Makes room at the end of a space, and returns where.
    fn place(self, end: &mut usize) -> usize {
        let start = end.next_multiple_of(self.align);
        *end = start + self.size;
        start
    }
}

/// Decodes the kernels of a module, or says what is wrong and on which line.
pub fn parse(text: &str) -> Parsed<Vec<Kernel>> {
    let special = SPECIAL.iter().zip(SINK + 1..).chain([(&"_", SINK)]);
    let mut parser = Parser {
        tokens: Tokens::new(text),
        scopes: vec![special.map(|(name, at)| (name.to_string(), Symbol::Register(at))).collect()],
        constants: Vec::new(),
        kernel: Kernel::default(),
        shared: HashMap::new(),
    };
    parser.module().map_err(|error| format!("line {}: {error}", parser.tokens.line))
}

struct Parser<'a> {
    tokens: Tokens<'a>,
    scopes: Vec<HashMap<String, Symbol>>,
    constants: Vec<u8>,
    kernel: Kernel,
    shared: HashMap<&'a str, usize>,
}

impl<'a> Parser<'a> {
    fn module(&mut self) -> Parsed<Vec<Kernel>> {
        let mut kernels = Vec::new();
        while self.tokens.peek().is_some() {
            match self.tokens.next()? {
                ".version" | ".target" | ".address_size" => _ = self.tokens.next()?,
                ".visible" | ".weak" | ".extern" => {}
                ".entry" => kernels.push(self.entry()?),
                ".func" => return Err("calls (`.func`) are not simulated: inline them".into()),
                space => self.variable(space)?,
            }
        }
        Ok(kernels)
    }

    fn define(&mut self, name: impl Into<String>, symbol: Symbol) {
        self.scopes.last_mut().expect("the module's scope stays").insert(name.into(), symbol);
    }

    fn declaration(&mut self) -> Parsed<(&'a str, VariableLayout)> {
        let align = if self.tokens.accept(".align") { self.tokens.number()? as usize } else { 1 };
        let element = self.tokens.next()?;
        let element = Type::parse(element.trim_start_matches('.'))
            .ok_or(format!("unknown type `{element}`"))?
            .bytes();
        let name = self.tokens.next()?;
        let mut size = element;
        while self.tokens.accept("[") {
            size *=
                if self.tokens.peek() == Some("]") { 0 } else { self.tokens.number()? as usize };
            self.tokens.expect("]")?;
        }
        Ok((name, VariableLayout { element, size, align: align.max(element) }))
    }

    fn variable(&mut self, space: &str) -> Parsed {
        if ![".shared", ".local", ".const", ".global"].contains(&space) {
            return Err(format!("unknown directive `{space}`"));
        }
        let (name, layout) = self.declaration()?;
        let symbol = match space {
            ".shared" if layout.size == 0 => Symbol::Address(DYNAMIC_SHARED),
            ".shared" => Symbol::Shared(layout),
            ".local" => Symbol::Address(layout.place(&mut self.kernel.local_bytes) as u64),
            _ => {
                let start = layout.place(&mut self.constants.len());
                self.constants.resize(start, 0);
                while ["=", "{", ",", "}"].iter().any(|mark| self.tokens.accept(mark)) {
                    if !matches!(self.tokens.peek(), Some("{" | ";")) {
                        let value = self.tokens.number()?.to_le_bytes();
                        self.constants.extend(&value[..layout.element]);
                    }
                }
                self.constants.resize(start + layout.size, 0);
                let window = if space == ".global" { Space::Constant.window() } else { 0 };
                Symbol::Address(window + start as u64)
            }
        };
        self.define(name, symbol);
        self.tokens.expect(";")
    }

    fn entry(&mut self) -> Parsed<Kernel> {
        self.kernel.name = self.tokens.next()?.into();
        self.kernel.registers = 1 + SPECIAL.len();
        self.kernel.max_threads = 1024;
        self.shared.clear();
        self.tokens.expect("(")?;
        let mut end = 0;
        while self.tokens.accept(".param") {
            let (name, layout) = self.declaration()?;
            let start = layout.place(&mut end);
            self.define(name, Symbol::Address(start as u64));
            self.kernel.parameters.push(start..end);
            self.tokens.accept(",");
        }
        self.tokens.expect(")")?;
        while self.tokens.peek() != Some("{") {
            let directive = self.tokens.next()?;
            let mut product = self.tokens.number()?;
            while self.tokens.accept(",") {
                product *= self.tokens.number()?;
            }
            match directive {
                ".maxntid" => self.kernel.max_threads = product as u32,
                ".minnctapersm" | ".maxnreg" => {}
                _ => return Err(format!("unknown directive `{directive}`")),
            }
        }
        self.body()?;
        self.kernel.constants = self.constants.clone();
        if end > 4096 || self.kernel.shared_bytes > 48 << 10 {
            return Err("a kernel may have 4 KiB of parameters and 48 KiB of shared arrays".into());
        }
        Ok(std::mem::take(&mut self.kernel))
    }

    fn body(&mut self) -> Parsed {
        let mut labels = HashMap::new();
        let mut branches = Vec::new();
        loop {
            let mut guard = None;
            if self.tokens.accept("@") {
                let wanted = !self.tokens.accept("!");
                guard = Some((self.value()?, wanted));
            }
            let mut operations = Vec::new();
            match self.tokens.next()? {
                "{" => self.scopes.push(HashMap::new()),
                "}" => _ = self.scopes.pop(),
                ".reg" => self.registers()?,
                ".pragma" => while self.tokens.next()? != ";" {},
                space if space.starts_with('.') => self.variable(space)?,
                label if label.ends_with(':') => {
                    if labels.insert(&label[..label.len() - 1], self.kernel.code.len()).is_some() {
                        return Err(format!("`{label}` is defined twice"));
                    }
                }
                "bra" | "bra.uni" => {
                    branches.push((self.kernel.code.len(), self.tokens.next()?));
                    operations.push(Operation::Branch(0));
                    self.tokens.expect(";")?;
                }
                opcode => {
                    let operands =
                        self.operands().map_err(|error| format!("`{opcode}`: {error}"))?;
                    operations = decode(opcode, &operands, &mut self.kernel)
                        .ok_or(format!("unknown opcode `{opcode}`"))?;
                }
            }
            let line = self.tokens.line;
            let done = self.scopes.len() == 1;
            operations.extend(done.then_some(Operation::Exit));
            let code =
                operations.into_iter().map(|operation| Instruction { operation, guard, line });
            self.kernel.code.extend(code);
            if done {
                break;
            }
        }
        for (at, label) in branches {
            let target = labels.get(label).ok_or(format!("unknown label `{label}`"))?;
            self.kernel.code[at].operation = Operation::Branch(*target);
        }
        Ok(())
    }

    fn registers(&mut self) -> Parsed {
        self.tokens.next()?;
        while !self.tokens.accept(";") {
            let name = self.tokens.next()?;
            let mut names = vec![name.to_string()];
            if self.tokens.accept("<") {
                names = (0..self.tokens.number()?).map(|index| format!("{name}{index}")).collect();
                self.tokens.expect(">")?;
            }
            for name in names {
                let register = self.kernel.register();
                self.define(name, Symbol::Register(register));
            }
            self.tokens.accept(",");
        }
        Ok(())
    }

    fn operands(&mut self) -> Parsed<Vec<Operand>> {
        let mut operands = Vec::new();
        while !self.tokens.accept(";") {
            operands.push(if self.tokens.accept("[") {
                let base = self.value()?;
                let offset = if self.tokens.accept("+") { self.tokens.number()? } else { 0 };
                self.tokens.expect("]")?;
                Operand::Address(base, offset)
            } else if self.tokens.accept("!") {
                Operand::Not(self.value()?)
            } else {
                let braces = self.tokens.accept("{");
                let mut values = vec![self.value()?];
                while self.tokens.accept(if braces { "," } else { "|" }) {
                    values.push(self.value()?);
                }
                if braces {
                    self.tokens.expect("}")?;
                }
                Operand::Values(values)
            });
            self.tokens.accept(",");
        }
        Ok(operands)
    }

    fn value(&mut self) -> Parsed<Register> {
        let name = self.tokens.peek().unwrap_or_default();
        let Some(&symbol) = self.scopes.iter().rev().find_map(|scope| scope.get(name)) else {
            return Ok(self.kernel.literal(self.tokens.number()?));
        };
        self.tokens.next()?;
        Ok(match symbol {
            Symbol::Register(register) => register,
            Symbol::Address(address) => self.kernel.literal(address),
            Symbol::Shared(layout) => {
                let end = &mut self.kernel.shared_bytes;
                let address = *self.shared.entry(name).or_insert_with(|| layout.place(end));
                self.kernel.literal(address as u64)
            }
        })
    }
}
