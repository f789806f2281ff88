//! `--probe`: hops at kernel functions of the user's choice.

use std::collections::BTreeMap;

use aya::Ebpf;
use wildmatch::WildMatch;

use super::attached::Probe;
use super::btf::{Btf, Part};
use super::{Error, layout, probes};
use events::stream::Coverage;

/// Each takes a while to attach and to detach, and taxes all the machine's traffic.
pub const MOST_FUNCTIONS: usize = 256;
/// By the position of the `sk_buff` among the function's arguments.
const PROGRAMS: [&str; 5] =
    ["svctrace_any0", "svctrace_any1", "svctrace_any2", "svctrace_any3", "svctrace_any4"];

/// The functions that the patterns mean, each with its program.
pub struct Chosen(BTreeMap<String, &'static str>);

impl Chosen {
    pub fn by(patterns: &[String], base: &Part) -> Result<Self, Error> {
        let mut chosen = BTreeMap::new();
        if patterns.is_empty() {
            return Ok(Self(chosen));
        }
        let modules = layout::read_every_module();
        let btf = Btf::new(base, &modules);
        let program = |function| {
            let takes_packet =
                |&at: &usize| btf.argument_struct(function, at) == Some(probes::SKB.as_bytes());
            (0..PROGRAMS.len()).find(takes_packet).map(|at| (function.to_owned(), PROGRAMS[at]))
        };
        for pattern in patterns {
            let glob = WildMatch::new(pattern);
            let found: Vec<_> =
                btf.functions().filter(|it| glob.matches(it)).filter_map(program).collect();
            if found.is_empty() {
                return Err(Error::NoFunction(events::text::printable(pattern).into()));
            }
            chosen.extend(found);
        }
        match chosen.len() {
            count if count > MOST_FUNCTIONS => Err(Error::TooManyFunctions(count)),
            _ if !probes::has_kprobes() => {
                Err(Error::CannotProbe("this kernel was built without kprobes".into()))
            }
            _ => Ok(Self(chosen)),
        }
    }

    /// The kernel refuses some functions, which the coverage then lists.
    pub fn attach(
        &self,
        ebpf: &mut Ebpf,
        attached: &mut Vec<Probe>,
        coverage: &mut Coverage,
    ) -> Result<(), Error> {
        let (before, mut refusal) = (attached.len(), None);
        for (function, program) in &self.0 {
            match probes::attach_kprobe(ebpf, program, function) {
                Ok(probe) => attached.push(probe),
                Err(error) => {
                    let why = probes::explain(&error);
                    refusal = Some(format!("{function}: {why}"));
                    probes::miss(coverage, &format!("--probe {function}"), why);
                }
            }
        }
        refusal
            .filter(|_| attached.len() == before)
            .map_or(Ok(()), |why| Err(Error::CannotProbe(why)))
    }
}
