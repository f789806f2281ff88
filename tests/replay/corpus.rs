//! The recordings in tests/corpus, and what the engine makes of them.

use std::path::{Path, PathBuf};

use engine::report::Report;
use engine::{Analysis, DEFAULT_TIMEOUT, Options, Update};
use events::recording::{Progress, Replay};
use events::select::Selection;
use events::{Entry, Start};
use svctrace_lab::scenario::{Scenario, corpus_file};
use svctrace_lab::scenarios;

/// The folders, each with the heading that the docs give its kernel.
pub const KERNELS: [(&str, &str); 4] = [
    ("5.10", "Linux 5.10"),
    ("6.1", "Linux 6.1"),
    ("6.12", "Linux 6.12"),
    ("local", "Linux 7.3 without kprobes"),
];

pub fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(name)
}

/// One scenario's recordings on one kernel, a file for each node.
pub struct Recorded {
    pub scenario: Scenario,
    pub kernel: &'static str,
    pub files: Vec<PathBuf>,
}

pub fn all() -> Vec<Recorded> {
    let on = |(kernel, _)| {
        scenarios::all().into_iter().filter_map(move |scenario| {
            let file = |node| corpus_file(&folder(kernel), &scenario.name, node);
            let files: Vec<_> = (0..).map(file).take_while(|file| file.exists()).collect();
            (!files.is_empty()).then_some(Recorded { scenario, kernel, files })
        })
    };
    KERNELS.into_iter().flat_map(on).collect()
}

impl Recorded {
    /// Each node alone, if there are several, and then all of them merged.
    pub fn streams(&self) -> Vec<Stream> {
        let alone = self.files.chunks(1).filter(|_| self.files.len() > 1);
        alone.chain([&self.files[..]]).map(Stream::open).collect()
    }
}

/// Checks every recording, on all the cores, and fails with all the complaints.
pub fn check_each(check: impl Fn(&Recorded) -> anyhow::Result<()> + Sync) {
    let (all, cores) = (all(), std::thread::available_parallelism().map_or(1, usize::from));
    let complain = |it: &Recorded| {
        Some(format!("{} on {}: {:#}", it.scenario.name, it.kernel, check(it).err()?))
    };
    let share =
        |core| all.iter().skip(core).step_by(cores).filter_map(complain).collect::<Vec<_>>();
    let complaints: Vec<String> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..cores).map(|core| scope.spawn(move || share(core))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(complaints.is_empty(), "{} failed:\n\n{}", complaints.len(), complaints.join("\n\n"));
}

pub struct Stream {
    pub starts: Vec<Start>,
    pub entries: Vec<Entry>,
}

impl Stream {
    pub fn open(files: &[PathBuf]) -> Self {
        let mut replay = Replay::open(files, &Progress::default()).unwrap();
        let entries = replay.by_ref().map(Result::unwrap).collect();
        assert_eq!(replay.take_warnings(), [""; 0]);
        Self { starts: replay.starts().to_vec(), entries }
    }

    /// Those that `svctrace read` would use.
    pub fn options(&self) -> Options {
        Options {
            selection: Selection::default().for_replay_of(&self.starts),
            timeout: self
                .starts
                .iter()
                .filter_map(|it| it.timeout)
                .max()
                .unwrap_or(DEFAULT_TIMEOUT),
            slow: self.starts.iter().filter_map(|it| it.slow).max(),
            ..Options::default()
        }
    }

    pub fn reports(&self) -> Vec<Report> {
        analyse(self.options(), &self.entries)
    }
}

pub fn analyse<'a>(options: Options, entries: impl IntoIterator<Item = &'a Entry>) -> Vec<Report> {
    let (mut analysis, mut reports) = (Analysis::new(options), Vec::new());
    for entry in entries {
        analysis.push(entry);
        while let Some(update) = analysis.next_update() {
            if let Update::Final(report) = update {
                reports.push(*report);
            }
        }
    }
    reports
}
