//! Resource arithmetic and its text form.

use std::collections::BTreeSet;

use allot_model::{Attributes, Ports, Resources};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn resources(text: &str) -> Resources {
    text.parse().unwrap()
}

#[test]
fn text_as_people_type_it_reads_like_the_clean_form() {
    let clean = "cpus:4;mem:8GiB;ports:[80,31000-32000];gpus:{0,1}";
    assert_eq!(resources(clean).to_string(), clean);
    for text in [
        " CPUS = 4 , Mem=8192 , ports=[31000 - 32000, 80] , GPUs={1, 0} ;",
        "cpus:4.0\r\n\r\nmem:8g\r\nports:[80,31000-31500,31501-32000]\r\ngpus:{0,1}\r\n",
    ] {
        assert_eq!(resources(text), resources(clean), "{text:?}");
    }
}

#[test]
fn bad_text_names_its_cause() {
    for (text, cause) in [
        ("cpus:-1", "negative"),
        ("cpus:NaN", "expected a number"),
        ("cpus:1,5", "each entry is NAME:VALUE"),
        ("cpus:1;cpus:2", "given twice"),
        ("cpu:1", "write cpus"),
        ("gpus:0.5", "whole numbers"),
        ("ports:[9-1]", "rising ranges"),
        ("ports:[70000]", "1-65535"),
        ("mem:{a}", "cannot be a set"),
    ] {
        let error = text.parse::<Resources>().unwrap_err().to_string();
        assert!(error.contains(cause), "{text:?}: {error}");
    }
}

#[test]
fn a_pick_names_the_ports_and_devices() {
    let pool = resources("cpus:4;ports:[80-81,90-99];gpus:{a,b,c}");
    let picked = pool.pick(&resources("cpus:1;ports:3;gpus:2"));
    assert_eq!(picked, Some(resources("cpus:1;ports:[80-81,90];gpus:{a,b}")));
    assert_eq!(pool.pick(&resources("gpus:{c}")), Some(resources("gpus:{c}")));
    assert_eq!(pool.pick(&resources("ports:[82]")), None);
    assert_eq!(pool.pick(&resources("cpus:4.001")), None);
}

#[test]
fn a_request_lacks_what_was_not_picked() {
    let request = resources("cpus:4;ports:[80-81];gpus:2");
    let held = resources("cpus:1;ports:[81-99];gpus:{a}").pick_up_to(&request);
    assert_eq!(request.lacking(&held), resources("cpus:3;ports:[80];gpus:1"));
}

#[test]
fn attribute_names_ignore_case_and_values_keep_it() {
    let attributes: Attributes = "Rack = R1, url:http://x".parse().unwrap();
    assert_eq!(attributes.to_string(), "rack:R1;url:http://x");
    assert!("rack:a;RACK:b".parse::<Attributes>().is_err());
}

fn ports() -> impl Strategy<Value = Ports> {
    let edge = || prop_oneof![1u16..30, 65_520u16..=65_535];
    let range = (edge(), 0u16..6).prop_map(|(first, span)| first..=first.saturating_add(span));
    prop::collection::vec(range, 0..6).prop_map(Ports::from_iter)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn ports_behave_as_sets(a in ports(), b in ports(), count in 0usize..20) {
        let (x, y): (BTreeSet<_>, BTreeSet<_>) = (a.iter().collect(), b.iter().collect());
        let from = |set: BTreeSet<u16>| set.into_iter().map(|port| port..=port).collect::<Ports>();
        prop_assert_eq!(a.union(&b), from(&x | &y));
        prop_assert_eq!(a.difference(&b), from(&x - &y));
        prop_assert_eq!(a.intersection(&b), from(&x & &y));
        prop_assert_eq!(a.is_subset(&b), x.is_subset(&y));
        prop_assert_eq!(a.lowest(count as u64), from(x.iter().copied().take(count).collect()));
    }

    #[test]
    fn whatever_parses_is_written_so_that_it_reads_back(
        text in "((cpus|mem|ports|gpus|x)[:=][-0-9.,gm\\[\\]{} é]{0,8}[;,]){0,3}"
    ) {
        if let Ok(parsed) = text.parse::<Resources>() {
            prop_assert_eq!(parsed.to_string().parse(), Ok(parsed));
        }
    }
}
