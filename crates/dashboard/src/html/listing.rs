//! Search, filters and pagination. Their state is all in the URL, so a link to it can be shared.

use std::ops::Range;
use std::str::FromStr;

use allot_model::{Grant, Invalid, Principal};
use axum::http::Uri;
use maud::{Markup, Render, html};

use super::format::number;
use crate::request::PageError;

const ADDRESS_BYTES: usize = 2048;
const SEARCH_WORDS: usize = 8;
const OWNERS: [(&str, &str); 2] = [("anyone", "anyone"), ("me", "only mine")];

/// A URL's query parameters. An empty value counts as absent.
pub struct Params {
    path: String,
    pairs: Vec<(String, String)>,
}

/// Search words. All must match, ignoring case.
#[derive(Clone)]
pub struct Search(Vec<String>);

/// A parameter with a fixed set of values, each with its label. The first is the default.
/// With only one, it is not shown.
pub struct Choice<'a> {
    name: &'a str,
    label: &'a str,
    options: &'a [(&'a str, &'a str)],
    pub value: &'a str,
}

impl Render for Choice<'_> {
    fn render(&self) -> Markup {
        html! {
            @if self.options.len() > 1 {
                label {
                    span.quiet { (self.label) }
                    select name=(self.name) {
                        @for (value, label) in self.options {
                            option value=(value) selected[*value == self.value] { (label) }
                        }
                    }
                }
            }
        }
    }
}

/// Which rows of a listing are on the current page.
pub struct Window {
    pub rows: Range<usize>,
    all: usize,
    size: usize,
}

impl Params {
    pub fn of(uri: &Uri) -> Result<Self, PageError> {
        let path = uri.path().to_string();
        let query = uri.query().unwrap_or_default();
        if path.len() + query.len() > ADDRESS_BYTES {
            return Err(PageError::bad_url(format!("it is longer than {ADDRESS_BYTES} bytes")));
        }
        let pairs = serde_urlencoded::from_str::<Vec<(String, String)>>(query);
        let pairs = pairs.map_err(|why| PageError::bad_url(why.to_string()))?.into_iter();
        Ok(Self { path, pairs: pairs.filter(|(_, value)| !value.is_empty()).collect() })
    }

    /// The value without surrounding white space.
    pub fn get(&self, name: &str) -> Option<&str> {
        Some(self.verbatim(name).trim()).filter(|it| !it.is_empty())
    }

    /// The value as it was given, or an empty text.
    pub fn verbatim(&self, name: &str) -> &str {
        self.pairs.iter().find(|it| it.0 == name).map_or("", |it| &it.1)
    }

    pub fn owned(&self, name: &str) -> Option<String> {
        self.get(name).map(Into::into)
    }

    /// A parameter that must be a valid `T`, or an empty text if it is absent.
    pub fn checked<T: FromStr<Err = Invalid>>(&self, name: &str) -> Result<String, PageError> {
        self.get(name).map(T::from_str).transpose()?;
        Ok(self.owned(name).unwrap_or_default())
    }

    pub fn search(&self) -> Result<Search, PageError> {
        let words = self.get("q").unwrap_or_default().split_whitespace();
        let words: Vec<_> = words.map(str::to_lowercase).collect();
        if words.len() > SEARCH_WORDS {
            return Err(PageError::bad_url(format!("a search has at most {SEARCH_WORDS} words")));
        }
        Ok(Search(words))
    }

    pub fn choice<'a>(
        &self,
        name: &'a str,
        label: &'a str,
        options: &'a [(&'a str, &'a str)],
    ) -> Result<Choice<'a>, PageError> {
        let given = self.get(name).unwrap_or(options[0].0);
        let (value, _) =
            options.iter().find(|it| it.0.eq_ignore_ascii_case(given)).ok_or_else(|| {
                let known: Vec<_> = options.iter().map(|it| it.0).collect();
                PageError::bad_url(format!(
                    "{given:?} is not a valid {name}; use {}",
                    known.join(", ")
                ))
            })?;
        Ok(Choice { name, label, options, value })
    }

    /// The parameter `owner`, and the viewer's principal if it asks for only what is theirs.
    pub fn owner<'a>(
        &self,
        grant: Option<&'a Grant>,
    ) -> Result<(Choice<'static>, Option<&'a Principal>), PageError> {
        let mut choice = self.choice("owner", "Owner", &OWNERS)?;
        if grant.is_none() {
            choice.options = &OWNERS[..1];
        }
        let principal = grant.filter(|_| choice.value == "me").map(|it| &it.principal);
        Ok((choice, principal))
    }

    pub fn number(&self, name: &str) -> Result<Option<u64>, PageError> {
        let parse = |text: &str| {
            let why = format!("{name} is {text:?}; use a whole number");
            text.parse().map_err(|_| PageError::bad_url(why))
        };
        self.get(name).map(parse).transpose()
    }

    /// Reads a parameter that must be 1 or more.
    pub fn ordinal(&self, name: &str) -> Result<Option<usize>, PageError> {
        let parse = |text: &str| {
            let wrong = || PageError::bad_url(format!("{name} is {text:?}; use a number from 1"));
            text.parse().ok().filter(|&it| it > 0).ok_or_else(wrong)
        };
        self.get(name).map(parse).transpose()
    }

    /// A page past the end is the last, since listings shrink while they are read.
    pub fn window(&self, all: usize, size: usize) -> Result<Window, PageError> {
        let page = self.ordinal("page")?.unwrap_or(1).min(all.div_ceil(size).max(1));
        Ok(Window { rows: (page - 1) * size..all.min(page * size), all, size })
    }

    /// This URL with one parameter changed, or removed if `value` is empty. It resets the page.
    pub fn with(&self, name: &str, value: &str) -> String {
        let others = self.pairs.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let others = others.filter(|it| ![name, "page", "before"].contains(&it.0));
        let pairs: Vec<_> = others.chain([(name, value)]).filter(|it| !it.1.is_empty()).collect();
        let query = serde_urlencoded::to_string(pairs).unwrap_or_default();
        format!("{}?{query}", self.path).trim_end_matches('?').into()
    }

    /// The search box and the drop-downs. Each `pinned` parameter that is set shows as a removable
    /// chip.
    pub fn form(&self, hint: &str, choices: &[&Choice<'_>], pinned: &[&str]) -> Markup {
        html! {
            form.filters #filters method="get" action=(self.path) role="search" {
                input #q type="search" name="q" value=[self.get("q")] placeholder=(hint)
                    aria-label=(hint) maxlength="200" autocomplete="off" spellcheck="false";
                @for choice in choices { (choice) }
                button.apply { "Apply" }
                @for (name, value) in pinned.iter().filter_map(|it| Some((it, self.get(it)?))) {
                    input type="hidden" name=(name) value=(value);
                    a.chip data-name=(name) href=(self.with(
                        name, "",
                    )) aria-label={ "Remove the filter " (name) " " (value) } {
                        span.quiet { (name) } " " (value) " ×"
                    }
                }
            }
        }
    }

    /// A form that is applied only by its button, for a page that does not refresh itself. A text
    /// field is its parameter, its label and an example.
    pub fn fields_form(
        &self,
        fields: &[[&str; 3]],
        choices: &[&Choice<'_>],
        hidden: Markup,
    ) -> Markup {
        html! {
            form.filters.fields #filters method="get" action=(self.path) role="search" {
                @for [name, label, example] in fields {
                    label {
                        span.quiet { (label) }
                        input name=(name) value=[self.get(name)] placeholder=(example)
                            maxlength="253" autocomplete="off" spellcheck="false";
                    }
                }
                @for choice in choices { (choice) }
                (hidden)
                button { "Apply" }
            }
        }
    }

    /// The pager of a listing that has the latest first. The parameter `name` is its position.
    pub fn cursor_pager(&self, name: &str, older: Option<&str>) -> Markup {
        html! {
            @if self.get(name).is_some() || older.is_some() {
                nav.pager id={ "pager-" (name) } aria-label="Pages" {
                    a href=[self.get(name).map(|_| self.with(name, ""))] { "Latest" }
                    a href=[older.map(|it| self.with(name, it))] rel="next" { "Older" }
                }
            }
        }
    }

    pub fn pager(&self, window: &Window) -> Markup {
        let Window { rows, all, size } = window;
        let page = rows.start / size + 1;
        let pages = all.div_ceil(*size);
        let to = |page: usize| self.with("page", &page.to_string());
        html! {
            @if pages > 1 {
                nav.pager #pager aria-label="Pages" {
                    span.quiet {
                        (number(rows.start + 1)) "–" (number(rows.end)) " of " (number(all))
                    }
                    a href=[(page > 1).then(|| to(page - 1))] rel="prev" { "Previous" }
                    a href=[(page < pages).then(|| to(page + 1))] rel="next" { "Next" }
                }
            }
        }
    }
}

impl Search {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether each word is in one of the texts.
    pub fn finds<'a, I: Iterator<Item = &'a str>>(&self, texts: impl Fn() -> I) -> bool {
        self.0.iter().all(|word| texts().any(|text| contains(text, word)))
    }

    /// About where in `text` the first word is, in bytes.
    pub fn position_in(&self, text: &str) -> usize {
        self.0.first().and_then(|word| text.to_lowercase().find(word)).unwrap_or(0)
    }

    /// As [`Self::finds`], and also searches `pairs`. A word such as `rack=r1` must match a pair
    /// exactly.
    pub fn finds_with<'a, I, P>(&self, texts: impl Fn() -> I, pairs: impl Fn() -> P) -> bool
    where
        I: Iterator<Item = &'a str>,
        P: Iterator<Item = (&'a str, &'a str)>,
    {
        self.0.iter().all(|word| {
            texts().any(|text| contains(text, word))
                || match word.split_once('=') {
                    Some((name, value)) => pairs()
                        .any(|it| it.0.eq_ignore_ascii_case(name) && it.1.to_lowercase() == value),
                    None => pairs().any(|(_, value)| contains(value, word)),
                }
        })
    }
}

/// `word` is in lower case.
fn contains(text: &str, word: &str) -> bool {
    if !text.is_ascii() {
        return text.to_lowercase().contains(word);
    }
    let first = word.as_bytes()[0];
    let word = word.as_bytes();
    let is_word = |it: &[u8]| it[0].to_ascii_lowercase() == first && it.eq_ignore_ascii_case(word);
    text.as_bytes().windows(word.len()).any(is_word)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn params(query: &str) -> Params {
        Params::of(&format!("/ui/tasks?{query}").parse().unwrap()).unwrap()
    }

    #[test]
    fn every_word_of_a_search_must_match_in_any_case() {
        let finds = |query: &str| {
            let search = params(&format!("q={query}")).search().unwrap();
            search.finds_with(|| ["Web-7", "ÄRGER"].into_iter(), || [("rack", "R10")].into_iter())
        };
        for query in ["", "+wEB+", "web+r1", "%C3%A4rg", "Rack%3Dr10"] {
            assert!(finds(query), "{query}");
        }
        for query in ["web+db", "rack%3Dr1", "web-77"] {
            assert!(!finds(query), "{query}");
        }
    }

    #[test]
    fn a_page_past_the_end_is_the_last_and_a_new_filter_starts_at_the_first() {
        let rows =
            |query, all| params(query).window(all, 50).map(|it| it.rows).map_err(|it| it.message);
        assert_eq!(rows("page=2", 120), Ok(50..100));
        assert_eq!(rows("page=18446744073709551615", 120), Ok(100..120));
        assert_eq!(rows("page=", 0), Ok(0..0));
        assert_eq!(rows("page=0", 1), Err("page is \"0\"; use a number from 1".into()));
        assert_eq!(params("q=a%26b&page=3").with("role", "x/y"), "/ui/tasks?q=a%26b&role=x%2Fy");
        assert_eq!(params("role=x&page=3").with("role", ""), "/ui/tasks");
    }
}
