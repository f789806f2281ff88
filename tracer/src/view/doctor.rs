//! What `svctrace doctor` prints.

use std::io::{self, Write};

use serde::Serialize;

use super::counted;
use super::terminal::Page;
use super::terminal::page::{BOLD, FAINT, verdict_style};
use crate::doctor::{Checkup, Note};
use engine::report::Verdict;
use events::stream::Coverage;

const INDENT: usize = 10;

#[derive(Serialize)]
#[serde(tag = "type", rename = "doctor")]
pub struct Account {
    pub node: String,
    pub kernel: String,
    pub can_trace: bool,
    /// Why it cannot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<String>,
    pub coverage: Coverage,
    pub has_drop_reasons: bool,
    #[serde(flatten)]
    pub checkup: Checkup,
}

impl Account {
    pub fn write(&self, out: &mut dyn Write, page: Page) -> io::Result<()> {
        let line = |out: &mut dyn Write, style, label: &str, text: &str| {
            page.wrap(out, &page.paint(style, format_args!("{label:INDENT$}")), INDENT, text)
        };
        let Checkup { namespaces, datapaths, risks, blind_spots, unchecked } = &self.checkup;
        line(out, BOLD, "Node", &format!("{}, Linux {}", self.node, self.kernel))?;
        if !datapaths.is_empty() {
            line(out, BOLD, "Datapath", &Vec::from_iter(datapaths.iter().copied()).join(", "))?;
        }
        line(out, BOLD, "Coverage", &self.coverage_in_brief())?;
        for gap in &self.coverage.missing {
            let text = format!("{}: {}. {}", gap.probe, gap.why, effect_of_missing(&gap.probe));
            line(out, FAINT, "  missing", &text)?;
        }
        if self.can_trace && !self.has_drop_reasons {
            let text = "drop reasons: they begin with Linux 5.17. A drop is known by its function.";
            line(out, FAINT, "  missing", text)?;
        }
        let kinds = [
            ("RISK", "  fix", verdict_style(Verdict::Degraded), risks),
            ("Hidden", "  try", BOLD, blind_spots),
        ];
        for (label, remedy, style, notes) in kinds {
            for Note { name, namespace, summary, advice, commands } in notes {
                writeln!(out)?;
                let place =
                    if namespace == "host" { String::new() } else { format!(" in {namespace}") };
                line(out, style, label, &format!("{name}{place}"))?;
                line(out, FAINT, "", summary)?;
                line(out, FAINT, remedy, advice)?;
                // Never wrapped, so that they can be copied.
                let show =
                    |it: &String| writeln!(out, "{:INDENT$}{}", "", events::text::printable(it));
                commands.iter().try_for_each(show)?;
            }
        }
        writeln!(out)?;
        unchecked.iter().try_for_each(|what| line(out, BOLD, "Not read", what))?;
        let total = match (namespaces.len(), risks.len() as u64) {
            (0, _) => "No settings were checked: no namespace that was read acts as a node.".into(),
            (_, 0) => "No known risk. If traffic fails, repeat it under `svctrace trace`.".into(),
            (_, count) => format!(
                "{}. `svctrace trace` shows whether traffic is affected.",
                counted(count, "risk")
            ),
        };
        page.wrap(out, "", 0, &total)
    }

    fn coverage_in_brief(&self) -> String {
        let Coverage { attached, missing, .. } = &self.coverage;
        match missing[..] {
            _ if !self.can_trace => "none: svctrace cannot trace here".into(),
            [] => format!("full: all {} probes attach", attached.len()),
            _ => format!("partial: {}", attached.join(", ")),
        }
    }
}

fn effect_of_missing(probe: &str) -> &'static str {
    match probe {
        "kprobes" => {
            "Rules, conntrack and IPVS are then inferred, so more findings are only likely."
        }
        "tracepoints and kprobes" => "Only the node's own devices are then seen, and no drops.",
        "kfree_skb" => "Drops are then not seen.",
        _ if probe.starts_with("tc") => "Payload in paged buffers may then be cut short.",
        _ => "Findings that rest on it are then less exact.",
    }
}
