//! Executor overhead: what running a task costs an agent beyond the task itself, and who pays.

use crate::words::words;
use crate::{Invalid, Quantities, ResourceName};

/// Who pays for executor overhead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OverheadPolicy {
    /// Overhead uses the agent's capacity and counts toward shares, but not toward the role's
    /// guarantee or limit.
    #[default]
    Uncharged,
    /// Overhead also counts toward the role's guarantee and limit.
    Charged,
    /// Overhead is taken out of what the task asks for. A task that asks for less than the overhead
    /// is refused.
    Minimum,
}

impl OverheadPolicy {
    /// What a launch takes from its offer beyond the task's own resources.
    pub fn added(self, overhead: &Quantities) -> Quantities {
        match self {
            Self::Uncharged | Self::Charged => overhead.clone(),
            Self::Minimum => Quantities::default(),
        }
    }
}

/// Checks an agent's executor overhead against what the agent has.
pub fn check_overhead(overhead: &Quantities, total: &Quantities) -> Result<(), Invalid> {
    let refuse = |why: String| Err(Invalid::value("executor overhead", &overhead.to_string(), why));
    for (name, amount) in overhead.iter() {
        if name.is_custom() || *name == ResourceName::Ports {
            return refuse("it may include only cpus, mem and disk".into());
        }
        if amount > total.get(name) {
            return refuse(format!(
                "the agent has only {name}:{}",
                name.format_rounded(total.get(name))
            ));
        }
    }
    Ok(())
}

/// Reads an agent's executor overhead. Nothing, `0` and `none` all stand for none.
pub fn parse_overhead(text: &str) -> Result<Quantities, Invalid> {
    if matches!(&*text.trim().to_ascii_lowercase(), "" | "0" | "none") {
        return Ok(Quantities::default());
    }
    let overhead = text.parse()?;
    // Only the kinds can be checked here, since what the machine has is not yet known.
    check_overhead(&overhead, &overhead)?;
    Ok(overhead)
}

words!(OverheadPolicy, "overhead policy" {
    Uncharged => "uncharged",
    Charged => "charged",
    Minimum => "minimum",
});
