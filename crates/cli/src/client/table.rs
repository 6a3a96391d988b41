//! Tables: which columns show at a given width, and how they line up.
//!
//! A table has no borders and one row to a line, so that `grep` and `awk` work. Only free text is
//! ever cut. Any other cell, such as an id, is shown whole or not at all.

use std::collections::BTreeSet;
use std::io;

use allot_model::display::counted;
use terminal_size::terminal_size_of;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::output;
use crate::failure::escaped;

const GAP: usize = 2;
/// Columns that may be left out are added only while free text keeps this many characters.
const TEXT_WIDTH: usize = 28;
/// Text that is cut shorter than this says nothing.
const LEAST_TEXT_WIDTH: usize = 16;
/// A longer id or name may stick out of its column, so that the other rows keep theirs.
const USUAL_WIDTH: usize = 24;

/// What becomes of a column when the table is too wide.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keep {
    Always,
    /// As `Always`, but the column exists only if some row has a value in it.
    IfAny,
    /// Free text that is always shown, and may be cut.
    Text,
    High,
    /// Free text that is shown if there is room after the `High` columns, and may be cut.
    SpareText,
    Low,
    /// Shown only with `--wide`, even on a pipe.
    OnlyWide,
}

/// A column's heading, its importance, and how to get its cell from an item.
pub type Column<T> = (&'static str, Keep, fn(&T) -> String);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Width {
    Within(usize),
    /// A pipe or a file.
    Unlimited,
    /// `--wide`.
    Wide,
}

impl Width {
    /// `COLUMNS` counts on a pipe too, because that is how `watch` gives its width.
    pub fn of_stdout(wide: bool) -> Self {
        if wide {
            return Self::Wide;
        }
        let given = std::env::var("COLUMNS").ok().and_then(|it| it.trim().parse().ok());
        let measured = || terminal_size_of(io::stdout()).map(|(width, _)| width.0.into());
        given.filter(|&it| it != 0).or_else(measured).map_or(Self::Unlimited, Self::Within)
    }
}

/// One column, with its cells.
struct Cells {
    heading: String,
    keep: Keep,
    cells: Vec<String>,
    /// These three cover every cell that the column has had.
    width: usize,
    widths: BTreeSet<usize>,
    has_value: bool,
}

impl Cells {
    fn new(heading: &str, keep: Keep) -> Self {
        let heading = escaped(heading);
        let (cells, widths) = Default::default();
        Self { width: heading.width(), widths, heading, keep, cells, has_value: false }
    }

    fn push(&mut self, text: String) {
        self.has_value |= !matches!(&*text, "" | "0" | "0/0");
        let text = cell(text);
        self.width = self.width.max(text.width());
        self.widths.insert(text.width().max(self.heading.width()));
        self.cells.push(text);
    }

    fn exists(&self, width: Width) -> bool {
        match self.keep {
            Keep::IfAny => self.has_value,
            Keep::OnlyWide => width == Width::Wide,
            _ => true,
        }
    }

    fn is_text(&self) -> bool {
        matches!(self.keep, Keep::Text | Keep::SpareText)
    }

    fn is_kept(&self, width: Width) -> bool {
        matches!(self.keep, Keep::Always | Keep::IfAny | Keep::Text) && self.exists(width)
    }

    /// The width of its longest cell that is shorter than `width`, if that is unusually long.
    fn narrower_than(&self, width: usize) -> Option<usize> {
        let next = self.widths.range(..width).next_back();
        next.copied().filter(|_| width > USUAL_WIDTH && !self.is_text())
    }

    /// The width that it needs before less important columns get any.
    fn needed(&self) -> usize {
        match self.keep {
            Keep::Text => self.width.min(TEXT_WIDTH),
            Keep::SpareText => self.width.min(LEAST_TEXT_WIDTH),
            _ => self.width,
        }
    }
}

/// Each column's width. Zero leaves the column out.
type Layout = Vec<usize>;

fn total(layout: &Layout) -> usize {
    layout.iter().filter(|&&it| it != 0).map(|it| it + GAP).sum::<usize>().saturating_sub(GAP)
}

pub struct Table {
    columns: Vec<Cells>,
}

impl Table {
    pub fn of<T>(items: &[T], columns: &[Column<T>]) -> Self {
        let mut table = Self { columns: Vec::new() };
        for (at, (heading, keep, cell)) in columns.iter().enumerate() {
            table.insert(at, heading, *keep, items.iter().map(cell));
        }
        table
    }

    /// Adds a column, at the end if `at` is beyond it.
    pub fn insert(
        &mut self,
        at: usize,
        heading: &str,
        keep: Keep,
        cells: impl IntoIterator<Item = String>,
    ) {
        let mut column = Cells::new(heading, keep);
        cells.into_iter().for_each(|text| column.push(text));
        self.columns.insert(at.min(self.columns.len()), column);
    }

    /// Always shows the column about GPUs, if the cluster or one of the rows has any.
    pub fn with_gpus(mut self, cluster_has_gpus: bool) -> Self {
        let about_gpus =
            self.columns.iter_mut().filter(|it| matches!(&*it.heading, "GPUS" | "GPU-H"));
        for column in about_gpus.filter(|it| cluster_has_gpus || it.has_value) {
            column.keep = Keep::Always;
        }
        self
    }

    /// Lets the column go early if `is_dull`, which says that it tells the reader nothing new.
    pub fn with_dull(mut self, heading: &str, is_dull: bool) -> Self {
        let columns = self.columns.iter_mut().filter(|it| is_dull && it.heading == heading);
        columns.filter(|it| it.exists(Width::Unlimited)).for_each(|it| it.keep = Keep::Low);
        self
    }

    /// What each column needs. While the important ones do not fit, the longest cells do not count.
    fn needs(&self, width: Width, most: usize) -> Layout {
        let is_important =
            |it: &Cells| it.is_kept(width) || (it.keep == Keep::High && it.has_value);
        let mut needs: Layout = self.columns.iter().map(Cells::needed).collect();
        loop {
            let important = self.columns.iter().enumerate().filter(|it| is_important(it.1));
            let fits = total(&important.clone().map(|(at, _)| needs[at]).collect()) <= most;
            let longest = important
                .filter_map(|(at, it)| Some((needs[at], at, it.narrower_than(needs[at])?)))
                .max();
            match longest {
                Some((_, at, narrower)) if !fits => needs[at] = narrower,
                _ => return needs,
            }
        }
    }

    fn layout(&self, width: Width) -> Layout {
        let columns = &self.columns;
        let whole = columns.iter().map(|it| if it.exists(width) { it.width } else { 0 }).collect();
        let most = match width {
            Width::Within(most) if total(&whole) > most => most,
            _ => return whole,
        };
        let needs = self.needs(width, most);
        let kept = |(it, &need): (&Cells, _)| if it.is_kept(width) { need } else { 0 };
        let mut layout: Layout = columns.iter().zip(&needs).map(kept).collect();
        self.add_while_room(&mut layout, &needs, Keep::High, most);
        self.add_while_room(&mut layout, &needs, Keep::SpareText, most);
        for (at, column) in columns.iter().enumerate() {
            if column.is_text() && layout[at] != 0 {
                let room = (most + layout[at]).saturating_sub(total(&layout));
                layout[at] = column.width.min(room.max(LEAST_TEXT_WIDTH));
            }
        }
        self.add_while_room(&mut layout, &needs, Keep::Low, most);
        layout
    }

    /// Adds the columns of one importance that fit and are not empty, from left to right.
    fn add_while_room(&self, layout: &mut Layout, needs: &Layout, keep: Keep, most: usize) {
        for (at, column) in self.columns.iter().enumerate() {
            let fits = total(layout) + GAP + needs[at] <= most;
            if column.keep == keep && column.has_value && fits {
                layout[at] = needs[at];
            }
        }
    }

    /// The headings, and then the rows.
    fn lines<'a>(&'a self, layout: &'a Layout) -> impl Iterator<Item = String> {
        let shown = || self.columns.iter().zip(layout.iter().copied()).filter(|it| it.1 != 0);
        let headings = line(shown().map(|(column, width)| (column.heading.clone(), width)));
        let row = move |row: usize| {
            line(shown().map(|(it, width)| {
                let text = &it.cells[row];
                (if it.is_text() { cut(text, width) } else { text.clone() }, width)
            }))
        };
        let count = self.columns.first().map_or(0, |it| it.cells.len());
        std::iter::once(headings).chain((0..count).map(row))
    }

    pub fn text(&self, width: Width) -> String {
        Vec::from_iter(self.lines(&self.layout(width))).join("\n")
    }

    /// Prints the table, and tells a person at a terminal if it has left out any values.
    pub fn print(&self, wide: bool) -> anyhow::Result<()> {
        let width = Width::of_stdout(wide);
        output::line(self.text(width))?;
        let columns = self.columns.iter().zip(self.layout(width));
        let hidden = columns.filter(|(it, shown)| *shown == 0 && it.has_value && it.exists(width));
        match hidden.count() {
            count @ 1.. if io::IsTerminal::is_terminal(&io::stderr()) => {
                output::note(format_args!("(--wide shows {})", counted(count, "more column")))
            }
            _ => Ok(()),
        }
    }
}

/// A table whose rows come over time. The headings are printed again whenever the columns move.
pub struct GrowingTable<const N: usize> {
    table: Table,
    wide: bool,
    printed: Layout,
}

impl<const N: usize> GrowingTable<N> {
    pub fn new(columns: [(&str, Keep); N], wide: bool) -> Self {
        let columns = columns.map(|(heading, keep)| Cells::new(heading, keep)).into();
        Self { table: Table { columns }, wide, printed: Vec::new() }
    }

    pub fn print(&mut self, rows: impl Iterator<Item = [String; N]>) -> anyhow::Result<()> {
        self.table.columns.iter_mut().for_each(|it| it.cells.clear());
        for row in rows {
            self.table.columns.iter_mut().zip(row).for_each(|(column, text)| column.push(text));
        }
        let layout = self.table.layout(Width::of_stdout(self.wide));
        let has_headings = layout == self.printed;
        self.table.lines(&layout).skip(has_headings.into()).try_for_each(output::line)?;
        self.printed = layout;
        Ok(())
    }
}

fn cell(text: String) -> String {
    if text.is_empty() { "-".into() } else { escaped(&text) }
}

/// `text` in at most `width` places of a terminal, with `...` at the end if it was longer.
pub fn cut(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.into();
    }
    let mut used = "...".len();
    let fits = |c: &char| {
        used += c.width().unwrap_or(0);
        used <= width
    };
    text.chars().take_while(fits).collect::<String>() + "..."
}

/// Pads each cell to its width. After a cell that sticks out, the others catch up where they can.
fn line(cells: impl Iterator<Item = (String, usize)>) -> String {
    let mut line = String::new();
    let (mut start, mut used) = (0_usize, 0);
    for (text, width) in cells {
        let padding = if start == 0 { 0 } else { start.saturating_sub(used).max(GAP) };
        line.extend(std::iter::repeat_n(' ', padding));
        line += &text;
        used += padding + text.width();
        start += width + GAP;
    }
    line
}

/// Lines up rows, such as labels and their values, and never cuts or leaves out a cell. A terminal
/// wraps a long last cell, which can then still be copied as one line.
pub fn aligned(rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>) -> String {
    let rows =
        Vec::from_iter(rows.into_iter().map(|row| Vec::from_iter(row.into_iter().map(cell))));
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for row in &rows {
        widths.iter_mut().zip(row).for_each(|(width, text)| *width = text.width().max(*width));
    }
    let lines = rows.into_iter().map(|row| line(row.into_iter().zip(widths.clone())));
    Vec::from_iter(lines).join("\n")
}

#[cfg(test)]
mod tests {
    use super::Keep::*;
    use super::*;

    const ID: &str = "sweep.17.a3f9c2";

    fn table(columns: &[(&str, Keep, &str)]) -> Table {
        let mut table = Table { columns: Vec::new() };
        for &(heading, keep, text) in columns {
            table.insert(usize::MAX, heading, keep, [text.to_string()]);
        }
        table
    }

    fn headings(table: &Table, width: Width) -> String {
        let text = table.text(width);
        Vec::from_iter(text.lines().next().unwrap().split_whitespace()).join(" ")
    }

    #[test]
    fn empty_and_then_unimportant_columns_go_first() {
        let table = table(&[
            ("ID", Always, ID),
            ("LOW", Low, "1"),
            ("EMPTY", High, ""),
            ("HIGH", High, "1"),
            ("GPUS", IfAny, "0"),
            ("EXTRA", OnlyWide, "1"),
        ]);
        assert_eq!(headings(&table, Width::Wide), "ID LOW EMPTY HIGH EXTRA");
        assert_eq!(headings(&table, Width::Unlimited), "ID LOW EMPTY HIGH");
        assert_eq!(headings(&table, Width::Within(33)), "ID LOW EMPTY HIGH");
        assert_eq!(headings(&table, Width::Within(32)), "ID LOW HIGH");
        assert_eq!(headings(&table, Width::Within(25)), "ID HIGH");
        assert_eq!(table.text(Width::Within(5)), format!("ID\n{ID}"));
        assert_eq!(headings(&table.with_gpus(true), Width::Within(25)), "ID GPUS");
    }

    #[test]
    fn only_free_text_is_cut_and_it_fills_the_line() {
        for text in ["word ".repeat(40), "日本語".repeat(40)] {
            let table = table(&[("ID", Always, ID), ("AGE", High, "3s"), ("WHY", Text, &text)]);
            for width in ID.len() + GAP + LEAST_TEXT_WIDTH..200 {
                let shown = table.text(Width::Within(width));
                let row = shown.lines().last().unwrap();
                assert!(row.starts_with(ID) && row.ends_with("..."), "{row}");
                assert!((width - 1..=width).contains(&row.width()), "{width}: {row}");
            }
            assert!(table.text(Width::Unlimited).ends_with(&text));
        }
    }

    #[test]
    fn only_the_row_with_a_long_name_overflows() {
        let long = "n".repeat(37);
        let mut table = Table { columns: Vec::new() };
        table.insert(0, "ID", Always, [ID, &long, &long].map(String::from));
        for (heading, keep) in [("STATE", Always), ("HOSTNAME", High), ("AGE", High)] {
            table.insert(usize::MAX, heading, keep, ["12345678"; 3].map(String::from));
        }
        let text = table.text(Width::Within(50));
        assert_eq!(headings(&table, Width::Within(50)), "ID STATE HOSTNAME AGE");
        assert_eq!(
            Vec::from_iter(text.lines().map(|it| it.len() > 50)),
            [false, false, true, true]
        );
        assert!(text.ends_with(&format!("{long}  12345678  12345678  12345678")), "{text}");
    }

    #[test]
    fn a_dull_column_goes_before_an_important_one() {
        let columns = [
            ("ID", Always, ID),
            ("OWNER", IfAny, "bob"),
            ("WAITED", High, "3s"),
            ("GPUS", IfAny, "0"),
        ];
        let table =
            table(&columns).with_gpus(true).with_dull("GPUS", true).with_dull("OWNER", true);
        assert_eq!(headings(&table, Width::Unlimited), "ID OWNER WAITED GPUS");
        assert_eq!(headings(&table, Width::Within(29)), "ID WAITED");
    }

    #[test]
    fn a_value_of_any_length_stays_on_its_line() {
        let long = "1234,".repeat(20_000);
        let rows = [["Failed", &long], ["Role", ""]].map(|row| row.map(String::from));
        assert_eq!(aligned(rows), format!("Failed  {long}\nRole    -"));
    }
}
