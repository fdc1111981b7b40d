//! The tables in the docs match the enums in the code.

use outlast::job::{Code, Outcome, WaitReason, Warning};
use outlast::observability::analysis::HealthStatus;
use strum::VariantArray;
use utoipa::PartialSchema;

use crate::support::prelude::*;

const ERRORS_PAGE: &str = include_str!("../../docs/errors.md");
const OPERATIONS_PAGE: &str = include_str!("../../docs/operations.md");

/// Returns the cells of the table rows under `heading` whose first cell is a code span.
fn parse_table_rows<'a>(page: &'a str, heading: &str) -> Vec<Vec<&'a str>> {
    let section =
        page.lines().skip_while(|line| *line != heading).skip(1).take_while(|line| !line.starts_with("## "));
    let parse_cells =
        |line: &'a str| line.trim_matches('|').split('|').map(|cell| cell.trim().trim_matches('`')).collect();
    section.filter(|line| line.starts_with("| `")).map(parse_cells).collect()
}

#[track_caller]
fn assert_documented(page: &str, heading: &str, expected_names: Value) {
    let mut documented_names: Vec<_> =
        parse_table_rows(page, heading).iter().map(|row| row[0].to_owned()).collect();
    let mut expected_names: Vec<String> = serde_json::from_value(expected_names).unwrap();
    documented_names.sort();
    expected_names.sort();
    assert_eq!(documented_names, expected_names, "{heading}");
}

#[test]
fn every_error_code_is_documented_once_with_status_cause_and_fix() {
    assert_documented(ERRORS_PAGE, "## Error codes", json!(Code::VARIANTS));
    for row in parse_table_rows(ERRORS_PAGE, "## Error codes") {
        let code: Code = serde_json::from_value(row[0].into()).unwrap();
        assert_eq!(row[1], code.get_http_status().to_string(), "{row:?}");
        assert!(row.len() == 4 && !row.contains(&""), "{row:?}");
    }
}

#[test]
fn every_wait_reason_outcome_warning_and_health_status_is_documented_once() {
    assert_documented(ERRORS_PAGE, "## Waiting reasons", json!(WaitReason::schema())["enum"].take());
    assert_documented(ERRORS_PAGE, "## Attempt outcomes", json!(Outcome::schema())["enum"].take());
    assert_documented(ERRORS_PAGE, "## Warnings", json!(Warning::schema())["enum"].take());
    assert_documented(OPERATIONS_PAGE, "## Health statuses", json!(HealthStatus::VARIANTS));
}
