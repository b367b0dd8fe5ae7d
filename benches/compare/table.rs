//! Figures on their way out of a sandbox, and the Markdown table that they end in.

use std::fmt;

/// Hands one figure to the table.
pub fn figure(row: &str, value: f64) {
    println!("{row}\t{value}");
}

/// Shows each column, and then the first column's ratio to each of the others.
#[derive(Default)]
pub struct Table {
    rows: Vec<String>,
    columns: Vec<Column>,
}

struct Column {
    name: String,
    figures: Vec<(usize, f64)>,
}

impl Column {
    /// The median of its runs.
    fn at(&self, row: usize) -> f64 {
        let mut runs: Vec<_> = self.figures.iter().filter(|figure| figure.0 == row).map(|figure| figure.1).collect();
        runs.sort_by(f64::total_cmp);
        runs.get(runs.len() / 2).copied().unwrap_or(f64::NAN)
    }
}

impl Table {
    /// Takes what [`figure`] printed in one run of a column.
    pub fn add_run(&mut self, name: &str, printed: &str) {
        let figures = printed.lines().filter_map(|line| line.split_once('\t')).map(|(row, value)| {
            let index = self.rows.iter().position(|known| known == row).unwrap_or_else(|| {
                self.rows.push(row.into());
                self.rows.len() - 1
            });
            (index, value.parse().unwrap())
        });
        match self.columns.iter_mut().find(|column| column.name == name) {
            Some(column) => column.figures.extend(figures),
            None => self.columns.push(Column { name: name.into(), figures: figures.collect() }),
        }
    }
}

fn cell(value: f64) -> String {
    match value {
        _ if !value.is_finite() => "-".into(),
        100.0.. => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((first, others)) = self.columns.split_first() else { return Ok(()) };
        let names = self.columns.iter().map(|column| column.name.clone());
        let heads: Vec<_> =
            names.chain(others.iter().map(|other| format!("{} / {}", first.name, other.name))).collect();
        writeln!(f, "| | {} |\n|---|{}", heads.join(" | "), "--:|".repeat(heads.len()))?;
        for (index, row) in self.rows.iter().enumerate() {
            let values = self.columns.iter().map(|column| column.at(index));
            let ratios = others.iter().map(|other| first.at(index) / other.at(index));
            writeln!(f, "| {row} | {} |", values.chain(ratios).map(cell).collect::<Vec<_>>().join(" | "))?;
        }
        Ok(())
    }
}
