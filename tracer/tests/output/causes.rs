//! `svctrace explain`.

use engine::causes;

use super::svctrace;

#[test]
fn every_cause_has_a_page_and_is_listed() {
    let (_, list) = svctrace(200, &["explain"]);
    for cause in causes() {
        let (status, page) = svctrace(80, &["explain", cause.name]);
        assert_eq!(status, 0);
        assert!(page.starts_with(cause.name) && page.contains("What to do"), "{page}");
        assert!(list.contains(&format!("  {} ", cause.name)), "{}", cause.name);
    }
    assert_eq!(svctrace(80, &["explain", "gremlins"]), (2, String::new()));
}
