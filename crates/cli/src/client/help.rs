//! The groups of commands in `allot --help`. Man pages and completions do not use them.

use std::fmt::Write;

use clap::Command;

const GROUPS: [(&str, &[&str]); 5] = [
    (
        "Run work",
        &["run", "job", "attach", "logs", "cp", "exec", "kill", "secret", "volume", "login"],
    ),
    ("See your work", &["queue", "explain", "tasks", "top", "history", "usage"]),
    (
        "See the cluster",
        &["status", "agents", "capacity", "roles", "frameworks", "offers", "masters", "events"],
    ),
    (
        "Operate the cluster",
        &[
            "init",
            "person",
            "token",
            "principal",
            "role",
            "reserve",
            "unreserve",
            "revocation",
            "agent",
            "framework",
            "backup",
            "trace",
        ],
    ),
    ("Without a cluster", &["dev", "sim", "completions", "man-pages"]),
];

/// `command`, with a heading in its help for each group. clap has only one heading for commands, so
/// each group is laid out as the help of a command of its own.
pub fn grouped(command: Command) -> Command {
    let style = *command.get_styles().get_header();
    let mut groups = String::new();
    for (heading, names) in GROUPS {
        let members = names.iter().filter_map(|name| command.find_subcommand(name));
        let summary = |it: &Command| {
            Command::new(it.get_name().to_owned())
                .about(it.get_about().cloned().unwrap_or_default())
        };
        let mut group = Command::new("allot")
            .subcommands(members.map(summary))
            .disable_help_subcommand(true)
            .help_template("{subcommands}");
        let _ = writeln!(groups, "{style}{heading}:{style:#}\n{}", group.render_help().ansi());
    }
    command.before_help(groups.trim_end().to_owned()).help_template(format!(
        "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n\
         {{before-help}}{style}Options:{style:#}\n{{options}}{{after-help}}"
    ))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::super::Cli;
    use super::*;

    #[test]
    fn the_help_lists_every_command_once() {
        let help = grouped(Cli::command()).render_help().to_string();
        for command in Cli::command().get_subcommands().filter(|it| !it.is_hide_set()) {
            let start = format!("\n  {}  ", command.get_name());
            assert_eq!(help.matches(&start).count(), 1, "add {start:?} to a group:\n{help}");
        }
    }
}
