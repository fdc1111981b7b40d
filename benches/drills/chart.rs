//! Renders the README's SVG chart.

use outlast::cli::drill::{Metric, Score};

use crate::ScenarioScores;

/// The scenario name, metric, title and unit suffix of each panel.
const PANELS: [(&str, Metric, &str, &str); 6] = [
    ("blackout", Metric::Failed, "Both regions down for 40 s: failed calls", ""),
    ("burst", Metric::Throttled, "A burst of five times the quota: throttled calls", ""),
    ("hang", Metric::Mean, "A region hangs: mean latency", " s"),
    ("brownout", Metric::Mean, "A region is 8 times slower: mean latency", " s"),
    ("loose-cap", Metric::LastCompletion, "High token limits, low quota: last response", " s"),
    ("mixed", Metric::P95, "Interactive jobs behind bulk work: p95", " s"),
];
const PANEL_WIDTH: usize = 440;
const PANEL_HEIGHT: usize = 130;
const MAX_BAR_WIDTH: f64 = 170.0;

/// Returns `None` unless `rows` has every scenario in `PANELS`.
pub fn render_chart(rows: &[ScenarioScores]) -> Option<String> {
    let (width, height) = (PANEL_WIDTH * 2 + 20, PANEL_HEIGHT * 3 + 40);
    let mut svg_elements = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#1f2328">"##
        ),
        format!(r##"<rect width="{width}" height="{height}" rx="8" fill="#fff"/>"##),
    ];
    for (index, (scenario_name, metric, title, unit)) in PANELS.into_iter().enumerate() {
        let row = rows.iter().find(|row| row.scenario.name == scenario_name)?;
        let bars = [
            ("Outlast", &row.outlast[0]),
            ("SDK", &row.sdk),
            ("Retrying SDK", &row.retrying_sdk),
            ("LiteLLM", &row.litellm),
        ];
        let max_value =
            bars.iter().map(|(_, score)| score.get_metric(metric)).fold(f64::MIN_POSITIVE, f64::max);
        let (x, y) = (20 + index % 2 * PANEL_WIDTH, 28 + index / 2 * PANEL_HEIGHT);
        svg_elements
            .push(format!(r#"<text x="{x}" y="{y}" font-size="14" font-weight="bold">{title}</text>"#));
        for (bar_index, (label, score)) in bars.into_iter().enumerate() {
            svg_elements.push(render_bar(
                label,
                score,
                (score.get_metric(metric), max_value, unit),
                (x, y + 24 + bar_index * 22),
            ));
        }
    }
    let note = "Shorter is better. Red: some jobs got no response; the bar covers only successful jobs.";
    svg_elements.push(format!(r##"<text x="20" y="{}" fill="#59636e">{note}</text></svg>"##, height - 14));
    Some(svg_elements.join("\n") + "\n")
}

fn render_bar(
    label: &str,
    score: &Score,
    (value, max_value, unit): (f64, f64, &str),
    (x, y): (usize, usize),
) -> String {
    let (color, loss_label) = match (score.job_count - score.complete_count, label) {
        (0, "Outlast") => ("#0969da", String::new()),
        (0, _) => ("#afb8c1", String::new()),
        (lost_count, _) => ("#f4a6a0", format!(", {lost_count} of {} jobs lost", score.job_count)),
    };
    let (bar_x, bar_width) = (x + 80, (value / max_value * MAX_BAR_WIDTH).max(1.0) as usize);
    let decimal_places = usize::from(!unit.is_empty());
    format!(
        r#"<text x="{x}" y="{y}">{label}</text><rect x="{bar_x}" y="{}" width="{bar_width}" height="15" rx="2" fill="{color}"/><text x="{}" y="{y}">{value:.decimal_places$}{unit}{loss_label}</text>"#,
        y - 12,
        bar_x + bar_width + 6,
    )
}
