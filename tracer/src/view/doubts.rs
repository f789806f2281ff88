//! A finding's chain, and what keeps it from being proven, in words.

use engine::report::{Finding, Hop, Link, Rival};

/// Rivals that are open for one reason share a line.
pub fn open_questions(finding: &Finding) -> Vec<String> {
    let mut rivals: Vec<&Rival> = finding.rivals.iter().collect();
    rivals.sort_by_key(|rival| rival.cause.map(|_| &rival.why));
    let line = |alike: &[&Rival]| {
        let Rival { why, check, .. } = alike[0];
        let causes: Vec<_> = alike.iter().filter_map(|rival| rival.cause).collect();
        let lead = if causes.is_empty() {
            String::new()
        } else {
            format!("it may be {}: ", causes.join(" or "))
        };
        let check = if *check == finding.fix { "" } else { check };
        format!("{lead}{}. {check}", why.trim_end_matches('.')).trim_end().to_owned()
    };
    rivals.chunk_by(|a, b| a.why == b.why).map(line).collect()
}

/// The line of evidence is among the open questions too.
pub fn is_open(finding: &Finding, evidence: &str) -> bool {
    finding.rivals.iter().any(|rival| rival.why == evidence)
}

pub fn ruled_out(finding: &Finding) -> Option<String> {
    let names = finding.ruled_out.join(", ");
    (!names.is_empty()).then(|| format!("On the traced part of the path, none of these: {names}."))
}

pub fn hop_in_words(hop: &Hop) -> String {
    let process = hop.process.as_ref().map(|it| format!("{} ", it.name)).unwrap_or_default();
    let backend = hop.backend.map(|it| format!(" via {it}")).unwrap_or_default();
    let link = if hop.link == Link::Question { "the same question" } else { "inferred" };
    format!(
        "{process}{} → {}/{}{backend}: {} (flow {}, {link})",
        hop.client,
        hop.target,
        hop.protocol,
        hop.verdict.name(),
        hop.id
    )
}
