//! The `--html` page, in a real browser.

use std::path::{Path, PathBuf};

use serde_json::json;
use tempfile::TempDir;

use crate::browser::Browser;
use crate::build::*;
use crate::command::run;
use crate::fixtures::{ALL, fixture};

const HOSTILE: &str = "</script><img/src=x/onerror=alert(1)>";

fn page_of(folder: &TempDir, inputs: &[&Path]) -> PathBuf {
    let page = folder.path().join("report.html");
    let output = run(inputs, &["--html", page.to_str().unwrap()]);
    assert!(output.status < 2, "{}", output.stderr);
    page
}

/// Lookups of which every fourth gets no answer.
fn mixed_lookups(count: u16) -> Vec<u8> {
    let mut packets = Vec::new();
    for id in 0..count {
        let (time, client) = (EPOCH + u64::from(id) * MILLI, format!("10.0.0.1:{}", 10_000 + id));
        let (server, name) =
            if id % 4 == 0 { ("10.0.0.9:53", HOSTILE) } else { ("10.0.0.2:53", "db") };
        packets.push((time, udp(&client, server, id + 1, 64, &dns(id, false, name))));
        if id % 4 != 0 {
            packets.push((time + 1000, udp(server, &client, id + 1, 64, &dns(id, true, name))));
        }
    }
    packets.push((EPOCH + 100 * SECOND, udp("10.0.0.1:9", "224.0.0.1:9", 1, 1, b"")));
    pcap(&packets)
}

#[test]
#[ignore = "needs a browser"]
fn a_long_trace_gives_a_small_page_with_the_whole_count() {
    let folder = tempfile::tempdir().unwrap();
    let page = page_of(&folder, &[&save(&folder, "long", &mixed_lookups(20_000))]);
    let page = std::fs::read_to_string(page).unwrap();
    assert!(page.len() < 64_000, "{} bytes", page.len());
    assert!(page.contains("5000 of 20000 flows failed") && page.contains("5000 of 5000"));
}

#[test]
#[ignore = "needs a browser"]
fn the_page_works_by_keyboard_in_light_and_dark_and_loads_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let capture = save(&folder, "<b id=injected>\u{202e}", &mixed_lookups(4));
    let mut browser = Browser::showing(&page_of(&folder, &[&capture]));
    let shown = "[...document.querySelectorAll('.flow')].filter(f => f.checkVisibility()).length";
    assert_eq!(browser.evaluate("document.querySelector('h2').textContent"), "Causes");
    assert_eq!(browser.evaluate(shown), 4);

    let text = browser.evaluate("document.body.innerText");
    assert!(
        text.as_str().unwrap().contains(HOSTILE) && !text.as_str().unwrap().contains('\u{202e}')
    );
    assert_eq!(browser.evaluate("document.querySelectorAll('img, #injected').length"), 0);

    ["/", "1", "0", "0", "0", "2"].into_iter().for_each(|key| browser.press(key));
    assert_eq!(browser.evaluate(shown), 1);
    browser.evaluate("document.activeElement.value = ''");
    ["Tab", " "].into_iter().for_each(|key| browser.press(key));
    assert_eq!(browser.evaluate("document.querySelector('output').value"), "3 of 4 shown");
    ["Tab", "Tab", "Tab", "Tab", "Enter"].into_iter().for_each(|key| browser.press(key));
    assert_eq!(browser.evaluate("document.querySelectorAll('.flow.ok[open]').length"), 1);
    browser.evaluate("document.querySelector('.cause a').focus()");
    browser.press("Enter");
    assert_eq!(browser.evaluate(shown), 4, "the link must undo the filter that hides its flow");

    for (scheme, colour) in [("light", "rgb(255, 255, 255)"), ("dark", "rgb(15, 19, 24)")] {
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        browser.call("Emulation.setEmulatedMedia", features);
        assert_eq!(browser.evaluate("getComputedStyle(document.body).backgroundColor"), colour);
    }
    for event in &browser.events {
        let url = event["params"]["request"]["url"].as_str().unwrap_or("data:");
        assert!(url.starts_with("data:") || url.ends_with("report.html"), "it loads {url}");
        let is_complaint =
            event["method"] == "Runtime.exceptionThrown" || event["method"] == "Log.entryAdded";
        assert!(!is_complaint, "{event}");
    }
}

#[test]
#[ignore = "needs a browser"]
fn the_diagrams_show_lanes_rewrites_and_the_fault() {
    let folder = tempfile::tempdir().unwrap();
    let lanes = [
        "client|bridge|node|server",
        "client|node|tunnel|tunnel|node|server",
        "client|node|tunnel|tunnel|node|server",
        "client|server",
        "client|bridge|node|target",
    ];
    for (name, lanes) in ALL.into_iter().zip(lanes) {
        let files = fixture(name);
        let files: Vec<_> = files.iter().map(PathBuf::as_path).collect();
        let mut browser = Browser::showing(&page_of(&folder, &files));
        let mut texts = |selector: &str| {
            let all =
                format!("[...document.querySelector('.flow').querySelectorAll('{selector}')]");
            browser.evaluate(&format!("{all}.map(it => it.innerText.split(' on ')[0]).join('|')"))
        };
        assert_eq!(texts(".lane small"), lanes, "{name}");
        assert_eq!(texts(".fault .spot"), "✗", "{name}");
        if name == "bridged-reply" {
            assert!(texts(".rewrite").as_str().unwrap().starts_with("DNAT: to "));
            assert_eq!(texts(".fault dt"), "source is|should be");
        }
    }
}
