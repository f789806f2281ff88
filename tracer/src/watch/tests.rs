//! Every failure of the lab's corpus makes an incident that replays to its finding.

use std::path::Path;

use engine::{Analysis, DEFAULT_TIMEOUT, Options, Update};
use events::recording::{Progress, Reader, Replay, incident};

use super::cut::Cut;
use super::ledger::Ledger;
use super::reel::Reel;

fn analysis(start: &events::Start) -> Analysis {
    let (selection, timeout) = (start.selection.clone(), start.timeout.unwrap_or(DEFAULT_TIMEOUT));
    Analysis::new(Options { selection, timeout, slow: start.slow, ..Options::default() })
}

/// Gives how many incidents it makes, and a complaint for each that replays otherwise.
fn check(file: &Path) -> (usize, Vec<String>) {
    let replay = Replay::open(&[file], &Progress::default()).unwrap();
    let (mut live, mut reel, mut ledger) =
        (analysis(&replay.starts()[0]), Reel::new(1), Ledger::default());
    for entry in replay.map(Result::unwrap) {
        reel.push(&entry, live.push(&entry));
        while let Some(update) = live.next_update() {
            if let Update::Final(report) = &update {
                ledger.offer(report, &reel);
            }
            reel.update(&update);
        }
    }
    let cases = ledger.take_due(reel.now, true);
    let complaints = cases.iter().filter_map(|case| {
        let head = incident::head(1, Cut::of(&reel, &case.examples).kept()).unwrap();
        let bytes = [head, incident::tail(reel.now, &case.tally).unwrap()].concat();
        let (mut again, due, mut found) = (analysis(&reel.start), &case.examples[0].report, None);
        for entry in Reader::new("incident", std::io::Cursor::new(bytes)).unwrap() {
            again.push(&entry.unwrap());
            while let Some(update) = again.next_update() {
                if let Update::Final(report) = update {
                    found = found.or(report
                        .findings
                        .first()
                        .filter(|_| report.label == due.label)
                        .map(|it| (it.cause, it.certainty)));
                }
            }
        }
        let due = (due.findings[0].cause, due.findings[0].certainty);
        (found != Some(due)).then(|| format!("{}: {due:?} replays as {found:?}", file.display()))
    });
    (cases.len(), complaints.collect())
}

#[test]
fn an_incident_gives_the_finding_that_the_whole_trace_gave() {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/corpus");
    let files =
        ["local", "6.12"].into_iter().flat_map(|kernel| corpus.join(kernel).read_dir().unwrap());
    let (counts, complaints): (Vec<_>, Vec<_>) =
        files.map(|file| check(&file.unwrap().path())).unzip();
    assert!(counts.iter().sum::<usize>() > 300);
    assert_eq!(complaints.concat(), [""; 0]);
}
