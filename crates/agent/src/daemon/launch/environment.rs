//! The variables that the agent gives a task to describe its allocation.

use std::collections::BTreeMap;

use allot_model::Quantities;
use allot_model::units::{MIB, format_thousandths};

const OPENMP: &str = "OMP_NUM_THREADS";
/// Without these, each library starts a thread for every cpu of the machine.
const THREAD_COUNTS: [&str; 5] =
    [OPENMP, "GOMAXPROCS", "NUMBA_NUM_THREADS", "PYTHON_CPU_COUNT", "RAYON_NUM_THREADS"];
/// These libraries fall back on `OMP_NUM_THREADS`, so they get no default if the task sets that.
const LIKE_OPENMP: [&str; 4] =
    ["BLIS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS", "OPENBLAS_NUM_THREADS"];

/// `ALLOT_MEM` is in MiB, like a bare number in `--mem`.
pub(crate) fn allocation(amounts: &Quantities) -> [(String, String); 2] {
    [
        ("ALLOT_CPUS".into(), format_thousandths(amounts.cpu_millis())),
        ("ALLOT_MEM".into(), (amounts.mem_bytes() / MIB).to_string()),
    ]
}

/// Defaults for the sizes of thread pools: the task's cpus, rounded up.
pub(crate) fn thread_counts(
    amounts: &Quantities,
    own: &BTreeMap<String, String>,
) -> impl Iterator<Item = (String, String)> + use<> {
    let count = amounts.cpu_millis().div_ceil(1000).max(1);
    let like_openmp = if own.contains_key(OPENMP) { &[][..] } else { &LIKE_OPENMP };
    THREAD_COUNTS.iter().chain(like_openmp).map(move |&name| (name.into(), count.to_string()))
}
