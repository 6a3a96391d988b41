//! Listings have a column for GPUs on a cluster that has any, even while none is in use.

use allot_json::Capacity;
use allot_sdk::Operator;
use serde::Serialize;

use super::output::{self, Listing};
use super::table::{Column, Table};

pub async fn exist(operator: &Operator) -> Result<bool, allot_sdk::Error> {
    Ok(Capacity::from(operator.status().await?.capacity).total.raw("gpus") != 0)
}

/// As [`output::listing`], for columns that include `GPUS`.
pub async fn listing<T: Serialize>(
    operator: &Operator,
    listing: Listing,
    items: &[T],
    columns: &[Column<T>],
) -> anyhow::Result<()> {
    if listing.json {
        return output::json(&items);
    }
    Table::of(items, columns).with_gpus(exist(operator).await?).print(listing.wide)
}
