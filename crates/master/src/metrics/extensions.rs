//! The metrics that extensions add to the master's page.

use std::fmt;

use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

use super::writer::MetricWriter;

/// One metric of an [`Extension`](crate::extension::Extension), with all its series. The extension
/// must bound their number.
#[derive(Clone, Debug)]
pub struct MetricFamily {
    /// A counter's name is written without `_total`.
    pub name: &'static str,
    /// One sentence.
    pub help: &'static str,
    /// If not, it is a gauge.
    pub is_counter: bool,
    /// The labels and the value of each series.
    pub series: Vec<(Vec<(&'static str, String)>, f64)>,
}

pub(super) fn write(families: &[MetricFamily], page: &mut MetricWriter<'_>) -> fmt::Result {
    for MetricFamily { name, help, is_counter, series } in families {
        let rows = series.iter().cloned();
        if *is_counter {
            let rows = rows.map(|(labels, value)| (labels, ConstCounter::new(value)));
            page.family(name, help, MetricType::Counter, rows)?;
        } else {
            let rows = rows.map(|(labels, value)| (labels, ConstGauge::new(value)));
            page.family(name, help, MetricType::Gauge, rows)?;
        }
    }
    Ok(())
}
