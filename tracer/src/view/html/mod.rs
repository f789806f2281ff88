//! One self-contained page about a trace. It loads nothing, and all text in it is escaped.

mod causes;
mod diagram;
mod digest;
mod flow;
mod lanes;
mod page;
mod times;

use maud::{Markup, Render};

pub use digest::Digest;
pub use page::page;

use engine::report::Verdict;
use events::text::printable;

/// Other people's text. The template escapes markup; this spells out what would reorder a line.
fn text(text: &str) -> Markup {
    printable(text).render()
}

/// A finding's sentence, in which backticks enclose code.
fn prose(sentence: &str) -> Markup {
    if sentence.matches('`').count() % 2 == 1 {
        return text(sentence);
    }
    maud::html! { @for (number, part) in sentence.split('`').enumerate() {
        @if number % 2 == 1 { code.quoted { (text(part)) } } @else { (text(part)) }
    } }
}

/// A sign and a word, so that colour is never needed.
fn verdict(verdict: Verdict) -> Markup {
    let sign = match verdict {
        Verdict::Ok => '✓',
        Verdict::Degraded => '▲',
        Verdict::Failed => '✗',
        Verdict::Unknown => '?',
    };
    maud::html! { span.verdict.(verdict.name()) { span aria-hidden="true" { (sign) " " } (verdict.name()) } }
}
