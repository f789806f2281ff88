//! A redacted recording replays to the same findings, and holds none of the real names and addresses.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::ensure;
use engine::Options;
use engine::report::Report;
use events::recording::Writer;
use events::redact::Redactor;

use crate::corpus::{analyse, check_each};

fn outcomes(reports: &[Report]) -> Vec<impl Ord + std::fmt::Debug> {
    let outcome = |it: &Report| {
        (
            it.time,
            it.verdict,
            it.findings.first().map(|it| (it.cause, it.certainty.name(), it.commands.len())),
        )
    };
    let mut all: Vec<_> = reports.iter().map(outcome).collect();
    all.sort();
    all
}

#[test]
fn redaction_keeps_every_finding_and_no_secret() {
    check_each(|recorded| {
        let (stream, with) =
            (crate::corpus::Stream::open(&recorded.files), &mut Redactor::new(&[53; 16]));
        let entries = with.copy(&stream.entries);
        let options =
            Options { selection: with.copy(&stream.options().selection), ..stream.options() };
        let (real, redacted) = (stream.reports(), analyse(options, &entries));
        let (due, found) = (outcomes(&real), outcomes(&redacted));
        ensure!(due == found, "{:?}", due.iter().zip(&found).find(|(a, b)| a != b));

        let mut writer = Writer::new(Vec::new())?;
        entries.iter().try_for_each(|entry| writer.write(entry, ""))?;
        let all = [writer.finish()?, serde_json::to_vec(&redacted)?].concat();
        let mut secrets: BTreeSet<Vec<u8>> = BTreeSet::new();
        for report in &real {
            for address in
                [Some(report.client), Some(report.target), report.backend].into_iter().flatten()
            {
                let octets = match address.ip() {
                    IpAddr::V4(it) if it.is_private() && it.octets()[3] != 0 => {
                        it.octets().to_vec()
                    }
                    IpAddr::V6(it) if it.is_unique_local() => it.octets().to_vec(),
                    _ => continue,
                };
                secrets.extend([octets, address.ip().to_string().into()]);
            }
            let names = [&report.client_name, &report.backend_name].into_iter().flatten();
            secrets.extend(names.filter(|it| it.starts_with("web")).map(|it| it.clone().into()));
        }
        secrets.extend(
            ["example", "ledger", "thumbs", "billing", "\x02db\x07default"].map(|it| it.into()),
        );
        let left = secrets.iter().find(|secret| memchr::memmem::find(&all, secret).is_some());
        ensure!(left.is_none(), "{:?} is left", left.map(|it| it.escape_ascii().to_string()));
        Ok(())
    });
}
