//! A bar chart of a report's first measure.

use std::fmt::Write;

use super::report::Report;

const LABELS: f64 = 250.0;
const BARS: f64 = 350.0;

pub(super) fn bars(report: &Report) -> String {
    let measure = report.figures.first().map_or("", |figure| &figure.measure);
    let figures: Vec<_> =
        report.figures.iter().filter(|figure| figure.measure == measure).collect();
    let longest = figures.iter().map(|figure| figure.max).fold(f64::MIN_POSITIVE, f64::max);
    let height = 64 + 30 * figures.len();
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{height}" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="760" height="{height}" fill="#fff"/>
<text x="12" y="22" font-weight="bold">{}</text>
<text x="12" y="42" fill="#59636e">{}: median and range</text>
"##,
        escape(&report.title),
        escape(measure)
    );
    for (index, figure) in figures.iter().enumerate() {
        let [median, min, max] =
            [figure.median, figure.min, figure.max].map(|value| value / longest * BARS);
        let colour = if figure.arm.starts_with("llama.cpp") { "#afb8c1" } else { "#2f81f7" };
        let _ = writeln!(
            svg,
            r##"<g transform="translate({LABELS} {})"><text x="-8" y="15" text-anchor="end">{}</text><rect width="{median:.1}" height="21" fill="{colour}"/><path d="M{min:.1} 10.5H{max:.1}" stroke="#1f2328"/><text x="{:.1}" y="15">{}</text></g>"##,
            56 + 30 * index,
            escape(&figure.arm),
            max + 8.0,
            figure.cell()
        );
    }
    svg + "</svg>\n"
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}
