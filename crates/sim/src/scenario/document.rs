//! Turns a scenario's TOML into a flat list of entries, each of which remembers where it is from.
//!
//! Variants, `--set` and `--sweep` are more entries, and a later one replaces an earlier.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Result, refuse};

/// Sections that are one table.
pub const SINGLE: [&str; 3] = ["master", "protections", "trace"];

/// Sections that hold a table for each name.
pub const NAMED: [&str; 4] = ["agents", "roles", "frameworks", "failures"];

#[derive(Clone, Debug)]
pub struct Entry {
    /// Empty at the top of the file.
    pub section: String,
    /// Empty in a section that is one table.
    pub name: String,
    /// Empty for the table's own heading.
    pub field: String,
    pub values: Vec<String>,
    pub origin: String,
}

#[derive(Clone, Debug, Default)]
pub struct Document {
    pub entries: Vec<Entry>,
    pub variants: Vec<(String, Vec<Entry>)>,
}

pub fn normal(key: &str) -> String {
    key.trim().to_ascii_lowercase().replace('-', "_")
}

struct Reader<'a> {
    file: &'a str,
    line_starts: Vec<usize>,
}

type Item<'a> = (&'a str, usize, &'a DeValue<'a>);

/// In the order of the file.
fn items<'a>(table: &'a DeTable<'a>) -> Vec<Item<'a>> {
    let item =
        |(key, value): (&'a Spanned<std::borrow::Cow<'a, str>>, &'a Spanned<DeValue<'a>>)| {
            (&**key.get_ref(), key.span().start, value.get_ref())
        };
    let mut items: Vec<_> = table.iter().map(item).collect();
    items.sort_by_key(|&(_, at, _)| at);
    items
}

pub fn parse(file: &str, text: &str) -> Result<Document> {
    let breaks = text.match_indices('\n').map(|(at, _)| at + 1);
    let reader = Reader { file, line_starts: std::iter::once(0).chain(breaks).collect() };
    let table = DeTable::parse(text).or_else(|error| {
        let at = error.span().map_or(0, |span| span.start);
        let line = reader.line_starts.partition_point(|&start| start <= at);
        let before = text.get(reader.line_starts[line - 1]..at).unwrap_or_default();
        let place = format!("{}, column {}", reader.place(at), before.chars().count() + 1);
        refuse(&place, format!("{}; a line of TOML reads key = \"value\"", error.message()))
    })?;
    let (variants, rest): (Vec<_>, Vec<_>) =
        items(table.get_ref()).into_iter().partition(|(key, ..)| normal(key) == "variants");
    let mut document = Document { entries: reader.entries(rest)?, variants: Vec::new() };
    for variants in variants {
        for (name, _, items) in reader.named_tables(variants)? {
            document.variants.push((name, reader.entries(items)?));
        }
    }
    Ok(document)
}

impl Reader<'_> {
    fn place(&self, at: usize) -> String {
        format!("{}, line {}", self.file, self.line_starts.partition_point(|&start| start <= at))
    }

    fn entries(&self, top: Vec<Item>) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for item @ (key, at, value) in top {
            let section = normal(key);
            let tables = match value {
                _ if NAMED.contains(&&*section) => self.named_tables(item)?,
                DeValue::Table(table) if SINGLE.contains(&&*section) => {
                    vec![(String::new(), at, items(table))]
                }
                _ if SINGLE.contains(&&*section) => {
                    return refuse(&self.place(at), format!("write [{section}], then its keys"));
                }
                _ => {
                    entries.push(self.entry("", "", item)?);
                    continue;
                }
            };
            for (name, at, items) in tables {
                let (field, values) = Default::default();
                let (section, origin) = (section.clone(), self.place(at));
                let heading = Entry { section, name, field, values, origin };
                let fields = items.into_iter();
                let fields = fields.map(|item| self.entry(&heading.section, &heading.name, item));
                let fields = fields.collect::<Result<Vec<_>>>()?;
                entries.push(heading);
                entries.extend(fields);
            }
        }
        let mut seen = std::collections::BTreeSet::new();
        match entries.iter().find(|it| !seen.insert((&it.section, &it.name, &it.field))) {
            Some(twice) => refuse(&twice.origin, "this is given twice"),
            None => Ok(entries),
        }
    }

    /// Takes `[agents.big]` as well as `[[agents]]` with `name = "big"`.
    fn named_tables<'a>(
        &self,
        (section, at, value): Item<'a>,
    ) -> Result<Vec<(String, usize, Vec<Item<'a>>)>> {
        let wrong = |at| refuse(&self.place(at), format!("write [{section}.NAME], then its keys"));
        let mut tables = Vec::new();
        match value {
            DeValue::Table(all) => {
                for (name, at, value) in items(all) {
                    let DeValue::Table(table) = value else { return wrong(at) };
                    tables.push((name.to_string(), at, items(table)));
                }
            }
            DeValue::Array(all) => {
                for (one, number) in all.iter().zip(1..) {
                    let at = one.span().start;
                    let DeValue::Table(table) = one.get_ref() else { return wrong(at) };
                    let (name, rest): (Vec<_>, Vec<_>) =
                        items(table).into_iter().partition(|(key, ..)| normal(key) == "name");
                    let name = name.first().and_then(|&(_, _, value)| scalar(value));
                    tables.push((name.unwrap_or_else(|| format!("{section}{number}")), at, rest));
                }
            }
            _ => return wrong(at),
        }
        Ok(tables)
    }

    fn entry(&self, section: &str, name: &str, (key, at, value): Item) -> Result<Entry> {
        let origin = format!("{}: {key}", self.place(at));
        let values = match value {
            DeValue::Array(all) => all.iter().map(|it| text(it.get_ref())).collect(),
            _ => text(value).map(|text| vec![text]),
        };
        // No top-level field is a table. `fields` rejects it with a clearer message.
        let Some(values) = values.or_else(|| section.is_empty().then(Vec::new)) else {
            return refuse(&origin, "this is nested too deeply; quote a name that holds a dot");
        };
        Ok(Entry { section: section.into(), name: name.into(), field: normal(key), values, origin })
    }
}

/// `{ cpus = 1, mem = "1GiB" }` reads as `cpus:1;mem:1GiB`.
fn text(value: &DeValue) -> Option<String> {
    let DeValue::Table(table) = value else { return scalar(value) };
    let pair = |(name, _, value): Item| Some(format!("{name}:{}", scalar(value)?));
    Some(items(table).into_iter().map(pair).collect::<Option<Vec<_>>>()?.join(";"))
}

fn scalar(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => Some(number.to_string()),
        DeValue::Float(number) => Some(number.to_string()),
        DeValue::Boolean(truth) => Some(truth.to_string()),
        DeValue::Datetime(time) => Some(time.to_string()),
        DeValue::Array(_) | DeValue::Table(_) => None,
    }
}
