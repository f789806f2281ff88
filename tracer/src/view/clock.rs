//! What a merge did to the nodes' clocks, in words.

use events::Start;

/// A sentence for each node but the one whose clock the times are on.
pub fn statements<'a>(nodes: impl IntoIterator<Item = &'a Start>) -> Vec<String> {
    let mut nodes = nodes.into_iter();
    let Some(base) = nodes.next() else { return Vec::new() };
    let own_shift = base.clock.map_or(0, |clock| clock.nanos);
    let statement = |start: &Start| {
        let (clock, node, base) = (start.clock?, &start.node, &base.node);
        let (lag, packets) = (clock.nanos.saturating_sub(own_shift), clock.packets.into());
        let basis = format!("by {} that two nodes saw", super::counted(packets, "packet"));
        let (seconds, way) =
            (lag.unsigned_abs() as f64 / 1e9, if lag > 0 { "behind" } else { "ahead of" });
        Some(match (lag, packets) {
            (0, 0) => {
                format!("{node} shares no packet with another node, so its clock is unchecked.")
            }
            (_, 0) => {
                format!("The clock of {node} is taken to be {seconds:.1} s {way} that of {base}.")
            }
            (0, _) => format!("The clock of {node} agrees with that of {base}, {basis}."),
            _ => format!(
                "The clock of {node} is {seconds:.6} s {way} that of {base}, {basis}; its times are corrected."
            ),
        })
    };
    nodes.filter_map(statement).collect()
}
