//! The thread that cuts incidents and writes them.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use engine::report::Report;
use events::Timestamp;
use events::incident::Tally;
use events::recording::incident::{TAIL, head};

use super::cut::{Breadth, Cut};
use super::folder::Folder;
use super::ledger::{Case, Kind};
use super::reel::Reel;

pub struct Order {
    /// Present if there are cases.
    pub reel: Option<Reel>,
    pub cases: Vec<Case>,
    pub counts: Vec<(Timestamp, Tally)>,
}

pub enum News {
    Kept { kind: Kind, file: String, time: Timestamp, example: Arc<Report> },
    NotKept { kind: Kind, error: io::Error, example: Arc<Report> },
    Gone(String),
}

pub struct Keeper {
    orders: Sender<Order>,
    news: Receiver<News>,
    done: Receiver<()>,
    /// There is one order at a time, since each holds a reel.
    pending: usize,
}

impl Keeper {
    pub fn start(mut folder: Folder) -> io::Result<Self> {
        let ((orders, ordered), (tell, news), (tell_done, done)) =
            (channel(), channel(), channel());
        std::thread::Builder::new().name("incidents".into()).spawn(move || {
            for order in ordered {
                carry_out(&mut folder, order, &|news| drop(tell.send(news)));
                let _ = tell_done.send(());
            }
        })?;
        Ok(Self { orders, news, done, pending: 0 })
    }

    pub fn has_room(&mut self) -> bool {
        self.pending -= self.done.try_iter().count();
        self.pending == 0
    }

    pub fn order(&mut self, order: Order) {
        self.pending += usize::from(self.orders.send(order).is_ok());
    }

    pub fn await_orders(&mut self) {
        self.done.iter().take(std::mem::take(&mut self.pending)).for_each(drop);
    }

    pub fn next_news(&self) -> Option<News> {
        self.news.try_recv().ok()
    }
}

fn carry_out(folder: &mut Folder, Order { reel, cases, counts }: Order, tell: &dyn Fn(News)) {
    for (time, tally) in counts {
        if !folder.recount(time, &tally) {
            tell(News::Gone(tally.file));
        }
    }
    let Some(reel) = reel else { return };
    for case in cases {
        let (kind, example) = (case.kind, case.examples[0].report.clone());
        tell(match keep(folder, &reel, case, tell) {
            Ok(file) => News::Kept { kind, file, time: reel.now, example },
            Err(error) => News::NotKept { kind, error, example },
        });
    }
}

fn keep(
    folder: &mut Folder,
    reel: &Reel,
    mut case: Case,
    tell: &dyn Fn(News),
) -> io::Result<String> {
    let run = reel.start.subset.unwrap_or_default();
    let mut bytes = head(run, Cut::of(reel, &case.examples).kept())?;
    if !folder.fits(&bytes) {
        bytes = head(run, Cut::with(reel, &case.examples, Breadth::OneExample).0.kept())?;
    }
    if !folder.fits(&bytes) {
        return Err(io::Error::other(format!(
            "it needs {} kB, which is more than --max-size",
            bytes.len() / 1000
        )));
    }
    folder
        .make_room(bytes.len() as u64 + TAIL)?
        .into_iter()
        .for_each(|name| tell(News::Gone(name)));
    case.tally.set_times(reel.now, case.times);
    folder.add(&bytes, reel.now, case.tally)
}
