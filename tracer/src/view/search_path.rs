//! Counts what resolvers waste by trying a name under each search domain first.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use compact_str::CompactString;
use serde::Serialize;

use engine::report::Report;
use events::Timestamp;

const MOST_MISSES: usize = 512;
const LONGEST_LOOKUP: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct SearchPaths {
    /// The latest questions that got NXDOMAIN.
    misses: VecDeque<Miss>,
    waste: Waste,
}

struct Miss {
    client: IpAddr,
    time: Timestamp,
    name: String,
    record_type: CompactString,
}

/// Of the lookups that succeeded only after at least one miss.
#[derive(Default, Serialize)]
pub struct Waste {
    pub lookups: u64,
    pub queries: u64,
    pub wasted_queries: u64,
    pub time_lost_ms: f64,
    pub example: String,
}

impl SearchPaths {
    pub fn add(&mut self, report: &Report) {
        let Some(dns) = &report.dns else { return };
        let (client, time) = (report.client.ip(), report.time);
        match dns.rcode.as_deref() {
            Some("NXDOMAIN") => {
                if self.misses.len() == MOST_MISSES {
                    self.misses.pop_front();
                }
                let (name, record_type) = (dns.name.clone(), dns.record_type.clone());
                self.misses.push_back(Miss { client, time, name, record_type });
            }
            Some("NOERROR") => self.conclude(client, time, &dns.name),
            _ => {}
        }
    }

    fn conclude(&mut self, client: IpAddr, time: Timestamp, name: &str) {
        while self.misses.pop_front_if(|miss| time - miss.time > LONGEST_LOOKUP).is_some() {}
        let (mut wasted, mut began, mut types) = (0, time, Vec::new());
        self.misses.retain(|miss| {
            let is_step = miss.client == client && is_search_step(&miss.name, name);
            if is_step {
                (wasted, began) = (wasted + 1, began.min(miss.time));
                if !types.contains(&miss.record_type) {
                    types.push(miss.record_type.clone());
                }
            }
            !is_step
        });
        if wasted > 0 {
            self.waste.lookups += 1;
            self.waste.wasted_queries += wasted;
            self.waste.queries += wasted + types.len() as u64;
            let micros =
                (self.waste.time_lost_ms * 1000.0).round() + (time - began).as_micros() as f64;
            self.waste.time_lost_ms = micros / 1000.0;
            name.clone_into(&mut self.waste.example);
        }
    }

    pub fn waste(&self) -> Option<&Waste> {
        Some(&self.waste).filter(|waste| waste.lookups > 0)
    }
}

/// The name that was found is the one that missed, under a shorter search domain or under none.
fn is_search_step(missed: &str, found: &str) -> bool {
    let (mut missed, mut found) = (missed.split('.').peekable(), found.split('.').peekable());
    let mut shared = 0;
    while missed.peek().is_some() && missed.peek() == found.peek() {
        (_, _, shared) = (missed.next(), found.next(), shared + 1);
    }
    if shared == 0 {
        return false;
    }
    let (missed, found): (Vec<_>, Vec<_>) = (missed.collect(), found.collect());
    missed.len() > found.len() && missed.ends_with(&found)
}

#[cfg(test)]
mod tests {
    use super::is_search_step;

    #[test]
    fn only_the_same_name_under_a_longer_domain_is_a_step() {
        assert!(is_search_step("api.example.svc.cluster.local", "api.example"));
        assert!(is_search_step("db.prod.default.svc.cluster.local", "db.prod.svc.cluster.local"));
        assert!(!is_search_step("www.one.example", "www.two.example"));
        assert!(!is_search_step("a.api.example", "api.example"));
        assert!(!is_search_step("api.example", "api.example"));
    }
}
