//! Writes metrics, a family at a time. The library escapes the labels.

use std::fmt;

use allot_model::ResourceName;
use prometheus_client::encoding::{DescriptorEncoder, EncodeLabelSet, EncodeMetric};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::metrics::{MetricType, TypedMetric};

pub(super) type Labels<'a, const N: usize> = [(&'static str, &'a str); N];

pub(super) struct MetricWriter<'a>(pub(super) DescriptorEncoder<'a>);

impl MetricWriter<'_> {
    pub(super) fn gauge(&mut self, name: &str, help: &str, value: f64) -> fmt::Result {
        self.gauges(name, help, [([], value)])
    }

    pub(super) fn gauges<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        rows: impl IntoIterator<Item = (Labels<'a, N>, f64)>,
    ) -> fmt::Result {
        let rows = rows.into_iter().map(|(labels, value)| (labels, ConstGauge::new(value)));
        self.family(name, help, MetricType::Gauge, rows)
    }

    /// The library appends `_total` to the name.
    pub(super) fn counters<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        rows: impl IntoIterator<Item = (Labels<'a, N>, f64)>,
    ) -> fmt::Result {
        let rows = rows.into_iter().map(|(labels, value)| (labels, ConstCounter::new(value)));
        self.family(name, help, MetricType::Counter, rows)
    }

    pub(super) fn histograms<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        rows: impl IntoIterator<Item = (Labels<'a, N>, &'a Histogram)>,
    ) -> fmt::Result {
        let rows = rows.into_iter().map(|(labels, histogram)| (labels, histogram.clone()));
        self.family(name, help, Histogram::TYPE, rows)
    }

    pub(super) fn family(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        mut rows: impl Iterator<Item = (impl EncodeLabelSet, impl EncodeMetric)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        rows.try_for_each(|(labels, metric)| metric.encode(family.encode_family(&labels)?))
    }
}

/// Converts an amount to cores, bytes or units. The model counts some resources in thousandths.
pub(super) fn in_base_unit(resource: &ResourceName, amount: u64) -> f64 {
    match resource {
        ResourceName::Mem | ResourceName::Disk | ResourceName::Ports => amount as f64,
        _ => amount as f64 / 1000.0,
    }
}
