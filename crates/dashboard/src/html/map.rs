//! The map of agents. Each cell is filled to its agent's load, so it can be read without colour.

use std::fmt::Write;

use maud::{Markup, html};

use super::format::{number, percent};

/// The agents in one block of the map, which is also one page of the table.
pub const BLOCK: usize = 100;
const LEVELS: [&str; 4] = ["up to 25%", "up to 50%", "up to 90%", "over 90%"];

pub struct Cell<'a> {
    pub id: &'a str,
    pub hostname: &'a str,
    pub load: f64,
    pub mark: Option<Mark>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mark {
    /// It takes no new tasks.
    Unschedulable,
    /// It is not connected.
    Disconnected,
}

impl Cell<'_> {
    fn level(&self) -> usize {
        [0.25, 0.5, 0.9].iter().filter(|&&bound| self.load > bound).count()
    }
}

/// Draws the cells ten to a row and ten units apart, as one path for each colour.
fn drawing(cells: &[Cell<'_>]) -> Markup {
    let [mut ground, mut closed, mut away] = <[String; 3]>::default();
    let mut fills = <[String; LEVELS.len()]>::default();
    for (row, cells) in cells.chunks(10).enumerate() {
        let _ = write!(ground, "M1 {}h{}", row * 10 + 5, cells.len() * 10 - 2);
        for (column, cell) in cells.iter().enumerate() {
            let x = column * 10 + 5;
            let y = row * 10 + 9;
            // In a block, a unit is about a pixel.
            let steps = if cells.len() == 1 { 10.0 } else { 1.0 };
            let height = (cell.load.min(1.0) * 8.0 * steps).ceil() / steps;
            if height > 0.0 && cell.mark != Some(Mark::Disconnected) {
                let _ = write!(fills[cell.level()], "M{x} {y}v-{height}");
            }
            let _ = match cell.mark {
                Some(Mark::Unschedulable) => write!(closed, "M{} {y}l8-8", x - 4),
                Some(Mark::Disconnected) => write!(away, "M{} {}l6-6m-6 0l6 6", x - 3, y - 1),
                None => Ok(()),
            };
        }
    }
    html! {
        path.ground d=(ground) {}
        @for (level, fill) in fills.iter().enumerate().filter(|it| !it.1.is_empty()) {
            path class={ "load l" (level) } d=(fill) {}
        }
        @if !closed.is_empty() { path.closed d=(closed) {} }
        @if !away.is_empty() { path.away d=(away) {} }
    }
}

fn single(cell: &Cell<'_>) -> Markup {
    html! { svg viewBox="1 1 8 8" aria-hidden="true" { (drawing(std::slice::from_ref(cell))) } }
}

/// Up to `BLOCK` agents are tiles that link to each agent. More are drawn in blocks, which link to
/// their page of the table through `page_address`.
pub fn map(cells: &[Cell<'_>], page: usize, page_address: impl Fn(usize) -> String) -> Markup {
    let example = |load, mark| single(&Cell { id: "", hostname: "", load, mark });
    html! {
        @if cells.len() <= BLOCK {
            .map.tiles {
                @for cell in cells {
                    a href={ "/ui/agents/" (cell.id) } data-key=(cell.id) title=(cell.hostname) {
                        (single(cell))
                        span {
                            b { (cell.hostname) }
                            span.quiet {
                                @match cell.mark {
                                    Some(Mark::Disconnected) => "away",
                                    Some(Mark::Unschedulable) => { (percent(cell.load)) ", closed" }
                                    None => (percent(cell.load)),
                                }
                            }
                        }
                    }
                }
            }
        } @else {
            a.skip href="#table" { "Skip the map" }
            .map.blocks.few[cells.len() <= 16 * BLOCK] {
                @for (index, block) in cells.chunks(BLOCK).enumerate() {
                    @let mean = block.iter().map(|it| it.load).sum::<f64>() / block.len() as f64;
                    @let name = format!(
                        "{} to {}: {} on average",
                        block[0].hostname,
                        block[block.len() - 1].hostname,
                        percent(mean),
                    );
                    a href={ (page_address(index + 1)) "#table" } title=(name) aria-label=(name)
                        aria-current=[(index + 1 == page).then_some("true")] {
                        svg viewBox="0 0 100 100" aria-hidden="true" { (drawing(block)) }
                        span.quiet { (block[0].hostname) }
                    }
                }
            }
        }
        ul.legend.map {
            li { (example(0.0, None)) "idle" }
            @for (load, name) in [0.25, 0.5, 0.75, 1.0].into_iter().zip(LEVELS) {
                li { (example(load, None)) (name) }
            }
            li { (example(0.0, Some(Mark::Unschedulable))) "closed" }
            li { (example(0.0, Some(Mark::Disconnected))) "away" }
            @if cells.len() > BLOCK {
                li { "A block is " (number(BLOCK)) " agents, and opens them below." }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ten_thousand_agents_take_a_hundred_links_and_each_has_its_own_mark() {
        let cell = |number: usize| Cell {
            id: "id",
            hostname: "host",
            load: if number == 9_923 { 0.01 } else { 1.0 },
            mark: (number == 111).then_some(Mark::Disconnected),
        };
        let cells: Vec<_> = (0..10_000).map(cell).collect();
        let html = map(&cells, 1, |page| format!("?page={page}")).into_string();
        let blocks: Vec<_> = html.split("href=\"?page=").skip(1).collect();
        assert_eq!(blocks.len(), 100);
        assert!(html.len() < 200_000, "{}", html.len());
        assert!(blocks[1].contains(r#"class="away" d="M12 18l6-6m-6 0l6 6""#), "{}", blocks[1]);
        assert_eq!(blocks[1].matches("v-8").count(), 99);
        assert!(blocks[99].contains(r#"class="load l0" d="M35 29v-1""#), "{}", blocks[99]);
    }
}
