//! Which links and commands a viewer could use. This decides only what a page offers.

use allot_model::{Grant, TokenKind};

/// Whether the viewer may change what `owner` owns, and read its files. An empty owner is nobody.
pub fn may_manage(grant: Option<&Grant>, owner: &str) -> bool {
    grant.is_none_or(|it| {
        it.kind != TokenKind::ReadOnly && it.may_manage(owner.parse().ok().as_ref())
    })
}

/// Those of the commands about something of `owner`'s that the viewer may run.
pub fn runnable<'a>(
    grant: Option<&Grant>,
    owner: &str,
    commands: impl IntoIterator<Item = (&'a str, String)>,
) -> Vec<(&'a str, String)> {
    let manages = may_manage(grant, owner);
    let reads_any_output = grant.is_some_and(|it| it.kind == TokenKind::ReadOnly);
    let may_run = |command: &str| {
        let reads_output =
            ["allot logs ", "allot job logs "].iter().any(|it| command.starts_with(it));
        manages || command.starts_with("allot explain ") || (reads_output && reads_any_output)
    };
    commands.into_iter().filter(|it| may_run(&it.1)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_viewer_is_offered_only_the_commands_that_their_token_allows() {
        let all = ["allot explain x", "allot job logs x", "allot kill x"];
        for (name, kind, owner, offered) in [
            ("boss", TokenKind::Admin, "", 3),
            ("ann", TokenKind::Framework, "ann", 3),
            ("ann", TokenKind::ReadOnly, "ann", 2),
            ("bob", TokenKind::Framework, "ann", 1),
            ("bob", TokenKind::Framework, "", 1),
        ] {
            let grant = Grant::new(name.parse().unwrap(), kind);
            let found = runnable(Some(&grant), owner, all.map(|it| (it, it.to_string())));
            assert_eq!(Vec::from_iter(found.iter().map(|it| it.0)), all[..offered]);
        }
    }
}
