//! Prints Markdown tables row by row, and formats their values.

use std::time::Duration;

pub fn print_header(columns: &[&str]) {
    println!();
    print_row(columns);
    println!("|{}", "---|".repeat(columns.len()));
}

pub fn print_row(cells: &[impl AsRef<str>]) {
    println!("| {} |", cells.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(" | "));
}

/// Two or three significant digits.
pub fn format_number(value: f64) -> String {
    match value {
        0.0 => "0".to_owned(),
        ..0.1 => format!("{value:.3}"),
        ..1.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => format_count(value.round() as usize),
    }
}

pub fn format_count(value: usize) -> String {
    match value {
        ..1000 => value.to_string(),
        _ => format!("{},{:03}", format_count(value / 1000), value % 1000),
    }
}

pub fn format_millis(duration: Duration) -> String {
    format_number(duration.as_secs_f64() * 1e3) + " ms"
}

pub fn format_megabytes(bytes: u64) -> String {
    format_number(bytes as f64 / 1e6) + " MB"
}

pub fn format_size(bytes: usize) -> String {
    match bytes {
        ..1024 => format!("{bytes} B"),
        1024..1_048_576 => format!("{} KiB", bytes >> 10),
        _ => format!("{} MiB", bytes >> 20),
    }
}
