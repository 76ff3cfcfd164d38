//! Computes the fraction of each grid cell that rectangles cover, in constant time per rectangle.

use std::ops::Range;

/// A 2D difference array of the rectangles' corners. Its prefix sums are the covered areas.
pub struct Coverage {
    corners: Vec<Vec<f64>>,
}

impl Coverage {
    pub fn new(column_count: usize, row_count: usize) -> Self {
        // A corner on the right or bottom edge writes to two cells past the grid.
        Self {
            corners: vec![vec![0.0; column_count + 2]; row_count + 2],
        }
    }

    /// Adds a rectangle that lies within the grid, measured in cells.
    pub fn add_rectangle(&mut self, x: Range<f64>, y: Range<f64>) {
        for (row, y_weight) in compute_edge_weights(y) {
            for (column, x_weight) in compute_edge_weights(x.clone()) {
                self.corners[row][column] += x_weight * y_weight;
            }
        }
    }

    /// Returns the covered fraction of every cell, row by row.
    pub fn into_fractions(mut self) -> Vec<Vec<f64>> {
        let mut above = vec![0.0; self.corners[0].len()];
        for row in &mut self.corners {
            let mut left = 0.0;
            for (cell, above) in row.iter_mut().zip(&mut above) {
                left += *cell;
                *above += left;
                *cell = *above;
            }
        }
        self.corners
    }
}

/// Returns +1 at `start` and -1 at `end`, each interpolated between the two nearest cells.
fn compute_edge_weights(Range { start, end }: Range<f64>) -> [(usize, f64); 4] {
    [
        (start as usize, 1.0 - start.fract()),
        (start as usize + 1, start.fract()),
        (end as usize, end.fract() - 1.0),
        (end as usize + 1, -end.fract()),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn computes_covered_fraction_of_each_cell() {
        let mut coverage = Coverage::new(3, 2);
        coverage.add_rectangle(0.5..3.0, 0.0..1.25);
        let fractions = coverage.into_fractions();
        assert_eq!(fractions[0][..4], [0.5, 1.0, 1.0, 0.0]);
        assert_eq!(fractions[1][..4], [0.125, 0.25, 0.25, 0.0]);
    }
}
