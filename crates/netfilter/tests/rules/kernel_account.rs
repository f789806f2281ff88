//! What the kprobes report is checked against the ruleset, which may have changed since.

use events::rule::{Backend, Hook, RuleQuery, RuleSearch, RuleSite};

use crate::lab::*;

/// The chain gets handle 1, and each rule and inline set the next.
fn load(policy: &str, rules: &str) {
    nft(&format!(
        "table ip t {{\nchain c {{\ntype filter hook forward priority 0; policy {policy}\n{rules}\n}}\n}}"
    ));
}

fn seen(handle: Option<u64>, dropped: bool) -> RuleQuery {
    let hook = Some(Hook::Forward);
    let site = RuleSite {
        family: 2,
        table: "t".into(),
        base_chain: "c".into(),
        hook,
        handle,
        dropped,
        ..RuleSite::default()
    };
    RuleQuery { site: Some(site), ..udp("10.1.0.7:4000", "10.2.0.9:53", Hook::Forward) }
}

fn outcome(found: RuleSearch) -> (Vec<Option<u64>>, &'static str) {
    let status = match (found.confirmed, found.rewritten) {
        (true, false) => "confirmed",
        (false, true) => "rewritten",
        (false, false) => "open",
        (true, true) => "contradictory",
    };
    (found.candidates.iter().map(|rule| rule.handle).collect(), status)
}

#[test]
#[ignore = "needs root"]
fn the_handle_picks_among_undecided_rules() {
    let mut lab = Lab::new();
    load("drop", "meta cpu 0 drop\nmeta cpu 1 drop\nmeta cpu 2 reject");
    assert_eq!(lab.texts(&RuleQuery { site: None, ..seen(None, false) }).len(), 4);
    assert_eq!(outcome(lab.find(&seen(Some(3), true))), (vec![Some(3)], "confirmed"));
    assert_eq!(outcome(lab.find(&seen(Some(4), false))), (vec![Some(4)], "confirmed"));
}

#[test]
#[ignore = "needs root"]
fn a_rewritten_rule_gives_its_successor() {
    let mut lab = Lab::new();
    load("drop", "udp dport 53 drop");
    assert_eq!(outcome(lab.find(&seen(Some(2), true))), (vec![Some(2)], "confirmed"));
    nft("flush chain ip t c; add rule ip t c udp dport 53 counter drop");
    assert_eq!(outcome(lab.find(&seen(Some(2), true))), (vec![Some(3)], "rewritten"));
    nft("flush chain ip t c");
    assert_eq!(outcome(lab.find(&seen(Some(2), true))), (vec![], "rewritten"));
}

#[test]
#[ignore = "needs root"]
fn a_reused_handle_is_not_believed() {
    let mut lab = Lab::new();
    load("accept", "udp dport 53 drop");
    for (rules, successors) in [
        ("tcp dport 22 drop\nudp dport 53 drop", vec![Some(3)]),
        ("udp dport 53 accept", vec![]),
        ("udp dport 53 counter drop", vec![Some(2)]),
    ] {
        nft("flush ruleset");
        load("accept", rules);
        assert_eq!(outcome(lab.find(&seen(Some(2), true))), (successors, "rewritten"), "{rules}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_rule_is_still_named_after_another_was_put_before_it() {
    let mut lab = Lab::new();
    load("accept", "udp dport 53 drop");
    nft("insert rule ip t c accept");
    let found = lab.find(&seen(Some(2), true));
    assert_eq!(found.candidates[0].position, Some(2));
    assert_eq!(outcome(found), (vec![Some(2)], "confirmed"));
}

#[test]
#[ignore = "needs root"]
fn the_policy_is_told_from_a_drop_after_the_chain() {
    let mut lab = Lab::new();
    load("drop", "meta cpu 0 continue\nmeta cpu 1 accept\nmeta cpu 2 drop");
    assert_eq!(outcome(lab.find(&seen(Some(2), false))), (vec![None], "confirmed"));
    assert_eq!(outcome(lab.find(&seen(Some(3), false))), (vec![], "open"));
    let policy = lab.only(&seen(None, false));
    kept(&policy, "policy drop");
    nft("chain ip t c { policy accept; }");
    assert_eq!(outcome(lab.find(&seen(None, false))), (vec![], "open"));
}

#[test]
#[ignore = "needs root"]
fn a_lookup_leads_to_the_element_that_dropped() {
    let mut lab = Lab::new();
    nft(
        "table ip t { map m { type inet_service : verdict; flags interval; elements = { 22 : accept, 50-60 : drop }; }; }",
    );
    load("drop", "udp dport vmap @m");
    let found = lab.find(&seen(Some(3), false));
    let rule = found.candidates[0].clone();
    assert_eq!(outcome(found), (vec![Some(3)], "confirmed"));
    assert_eq!(rule.element.as_ref().unwrap().text, "50-60 : drop");
    lab.remove(&seen(Some(3), false), &rule, "50-60 : drop");
    assert_eq!(outcome(lab.find(&seen(Some(3), false))), (vec![None], "confirmed"));
}

#[test]
#[ignore = "needs root"]
fn a_legacy_table_is_confirmed_by_its_counter() {
    let mut lab = Lab::new();
    let rules = "*filter\n-A OUTPUT -p udp --dport 53 -j DROP\nCOMMIT\n*mangle\n-A OUTPUT -j ACCEPT\nCOMMIT";
    restore(Backend::IptablesLegacy, rules);
    let sent = send("192.0.2.9:53");
    let in_table = |table: &str| {
        let site = RuleSite { legacy: true, family: 2, table: table.into(), ..RuleSite::default() };
        RuleQuery { site: Some(site), ..sent.clone() }
    };
    assert_eq!(outcome(lab.find(&in_table("filter"))), (vec![None], "confirmed"));
    assert_eq!(outcome(lab.find(&in_table("mangle"))), (vec![], "open"));
    restore(Backend::IptablesLegacy, rules);
    assert_eq!(outcome(lab.find(&in_table("filter"))), (vec![None], "rewritten"));
}
