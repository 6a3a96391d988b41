//! The scenarios that are compiled into the program.

/// Each one's name and text.
pub const ALL: [(&str, &str); 6] = [
    ("hoarding", include_str!("../../scenarios/hoarding.toml")),
    ("starvation", include_str!("../../scenarios/starvation.toml")),
    ("fragments", include_str!("../../scenarios/fragments.toml")),
    ("overhead", include_str!("../../scenarios/overhead.toml")),
    ("revocation", include_str!("../../scenarios/revocation.toml")),
    ("failures", include_str!("../../scenarios/failures.toml")),
];

pub fn text(name: &str) -> Option<&'static str> {
    ALL.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|&(_, text)| text)
}

/// The `description` of a scenario's text.
pub fn description(text: &str) -> String {
    let entries = super::document::parse("", text).map(|it| it.entries).unwrap_or_default();
    let entry = entries.into_iter().find(|entry| entry.field == "description");
    entry.map(|entry| entry.values.concat()).unwrap_or_default()
}
