//! Suggests a correction for a misspelt name.

/// "did you mean" and the nearest of `names`, if one is near.
pub fn suggestion<'a>(given: &str, names: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let given = given[..given.floor_char_boundary(80)].to_lowercase();
    let distances =
        names.into_iter().map(|name| (strsim::osa_distance(&given, &name.to_lowercase()), name));
    let (distance, name) = distances.min()?;
    (distance <= given.len().div_ceil(3)).then(|| format!("did you mean {name:?}?"))
}
