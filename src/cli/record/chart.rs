//! Line charts over one time axis, stacked in one SVG image.

use super::samples::Event;
use html_escape::encode_text;

const WIDTH: f64 = 900.0;
const LEFT: f64 = 56.0;
const RIGHT: f64 = WIDTH - 24.0;
const PLOT_HEIGHT: f64 = 130.0;
const LINE_HEIGHT: f64 = 16.0;
/// A generous guess, since text cannot be measured here.
const LETTER_WIDTH: f64 = 7.0;
/// Okabe and Ito's palette, which colour-blind readers can tell apart, without its yellow.
const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"];
const DASHES: [&str; 3] = ["none", "6 3", "2 2"];

pub struct Chart {
    pub title: &'static str,
    pub series: Vec<Series>,
}

/// A value for each time. A gap breaks the line.
pub struct Series {
    pub name: String,
    pub values: Vec<Option<f64>>,
}

/// From zero to `end`, with a tick at each `step`.
struct Axis {
    step: f64,
    end: f64,
}

impl Axis {
    /// Takes a step of 1, 2 or 5 times a power of ten, so that there are at most `ticks` of them.
    fn reaching(largest: f64, ticks: f64) -> Axis {
        let end = if largest > 0.0 { largest } else { 1.0 };
        let power = 10f64.powf((end / ticks).log10().floor());
        let step = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * power).find(|step| step * ticks >= end);
        Axis { step: step.unwrap_or(10.0 * power), end }
    }

    fn rounded_up(self) -> Axis {
        Axis { end: (self.end / self.step).ceil() * self.step, ..self }
    }

    /// Each tick's share of the axis, and its label.
    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.step.log10().floor()).max(0.0) as usize;
        let values = (0..=(self.end / self.step + 1e-9) as u32).map(|tick| f64::from(tick) * self.step);
        values.map(move |value| (value / self.end, format!("{value:.decimals$}")))
    }
}

/// Draws from the top down.
struct Canvas<'a> {
    times: &'a [f64],
    events: &'a [Event],
    duration: f64,
    elements: Vec<String>,
    y: f64,
}

pub fn draw(times: &[f64], charts: &[Chart], events: &[Event]) -> String {
    let duration = times.iter().chain(events.iter().map(|event| &event.seconds)).fold(1e-3, |a, b| b.max(a));
    let mut canvas = Canvas { times, events, duration, elements: Vec::new(), y: 0.0 };
    for (number, chart) in charts.iter().enumerate() {
        canvas.y += 1.5 * LINE_HEIGHT;
        canvas.text(LEFT, canvas.y, r#"font-weight="bold" font-size="14""#, chart.title);
        canvas.legend(&chart.series);
        if number == 0 {
            canvas.event_labels();
        }
        canvas.plot(&chart.series);
    }
    let (height, elements) = (canvas.y + LINE_HEIGHT, canvas.elements.join("\n"));
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" role="img"
 font-family="sans-serif" font-size="12" fill="#222">
<rect width="100%" height="100%" fill="white"/>
{elements}
</svg>
"##
    )
}

fn stroke(number: usize) -> String {
    let (colour, dashes) = (COLOURS[number % COLOURS.len()], DASHES[number / COLOURS.len() % DASHES.len()]);
    format!(r#"stroke="{colour}" stroke-dasharray="{dashes}" stroke-width="1.8" stroke-linecap="round""#)
}

fn across(share: f64) -> f64 {
    LEFT + share * (RIGHT - LEFT)
}

fn width_of(text: &str) -> f64 {
    text.chars().count() as f64 * LETTER_WIDTH
}

impl Canvas<'_> {
    fn text(&mut self, x: f64, y: f64, style: &str, text: &str) {
        self.elements.push(format!(r#"<text x="{x:.1}" y="{y:.1}" {style}>{}</text>"#, encode_text(text)));
    }

    /// `tooltip` shows when the pointer rests on the line.
    fn path(&mut self, steps: &str, style: &str, tooltip: &str) {
        let tooltip = encode_text(tooltip);
        self.elements.push(format!(r#"<path d="{steps}" fill="none" {style}><title>{tooltip}</title></path>"#));
    }

    fn legend(&mut self, series: &[Series]) {
        let mut x = RIGHT;
        for (number, Series { name, .. }) in series.iter().enumerate().filter(|(_, series)| !series.name.is_empty()) {
            let width = 36.0 + width_of(name);
            if x + width > RIGHT {
                (x, self.y) = (LEFT, self.y + LINE_HEIGHT);
            }
            self.path(&format!("M{x} {}h16", self.y - 4.0), &stroke(number), name);
            self.text(x + 21.0, self.y, "", name);
            x += width;
        }
    }

    /// Puts each label on the first of a few rows that has room. One that finds none is left to its line's tooltip.
    fn event_labels(&mut self) {
        let mut free_from = [0.0; 3];
        let top = self.y;
        for Event { seconds, what } in self.events {
            let x = across(seconds / self.duration).min(WIDTH - width_of(what) / 2.0);
            let Some(row) = free_from.iter().position(|free| *free <= x - width_of(what) / 2.0) else { continue };
            free_from[row] = x + width_of(what) / 2.0;
            let y = top + (row + 1) as f64 * LINE_HEIGHT;
            self.text(x, y, r#"text-anchor="middle" font-style="italic""#, what);
            self.y = self.y.max(y);
        }
    }

    fn plot(&mut self, series: &[Series]) {
        let bottom = self.y + 10.0 + PLOT_HEIGHT;
        let up = |share: f64| bottom - share * PLOT_HEIGHT;
        let largest = series.iter().flat_map(|series| series.values.iter().flatten()).fold(0.0, |a, b| b.max(a));
        let axis = Axis::reaching(largest, 5.0).rounded_up();
        for (share, label) in axis.ticks() {
            self.path(&format!("M{LEFT} {:.1}H{RIGHT}", up(share)), r##"stroke="#e2e2e2""##, &label);
            self.text(LEFT - 6.0, up(share) + 4.0, r#"text-anchor="end""#, &label);
        }
        let (unit, length) = match self.duration {
            ..600.0 => ("s", 1.0),
            ..36_000.0 => ("min", 60.0),
            _ => ("h", 3600.0),
        };
        for (share, label) in Axis::reaching(self.duration / length, 10.0).ticks() {
            self.text(across(share), bottom + LINE_HEIGHT, r#"text-anchor="middle""#, &format!("{label} {unit}"));
        }
        for Event { seconds, what } in self.events {
            let steps = format!("M{:.1} {bottom}v-{PLOT_HEIGHT}", across(seconds / self.duration));
            self.path(&steps, r##"stroke="#777" stroke-dasharray="3 3""##, what);
        }
        for (number, Series { name, values }) in series.iter().enumerate() {
            let points = self.times.iter().zip(values);
            let points = points.map(|(time, value)| Some((across(time / self.duration), up((*value)? / axis.end))));
            self.path(&line_through(points), &stroke(number), name);
        }
        self.y = bottom + LINE_HEIGHT;
    }
}

/// Each run starts with a step of no length, so that a lone point shows as a dot.
fn line_through(points: impl Iterator<Item = Option<(f64, f64)>>) -> String {
    let mut drawing = false;
    let steps = points.filter_map(|point| {
        let continues = std::mem::replace(&mut drawing, point.is_some());
        point.map(|(x, y)| if continues { format!("L{x:.1} {y:.1}") } else { format!("M{x:.1} {y:.1}h0") })
    });
    steps.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_fall_on_round_numbers() {
        let labels = |largest| Axis::reaching(largest, 5.0).rounded_up().ticks().map(|tick| tick.1).collect::<Vec<_>>();
        assert_eq!(labels(87.0), ["0", "20", "40", "60", "80", "100"]);
        assert_eq!(labels(0.13), ["0.00", "0.05", "0.10", "0.15"]);
        assert_eq!(labels(0.0).last().unwrap(), "1.0");
    }

    #[test]
    fn a_gap_breaks_the_line() {
        let points = [Some((0.0, 1.0)), Some((1.0, 2.0)), None, Some((3.0, 4.0))];
        assert_eq!(line_through(points.into_iter()), "M0.0 1.0h0L1.0 2.0M3.0 4.0h0");
    }
}
