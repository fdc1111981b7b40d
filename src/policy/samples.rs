//! A sliding window of samples.

use std::collections::VecDeque;

/// The most recent `CAPACITY` samples.
#[derive(Debug, Default)]
pub struct SampleWindow<const CAPACITY: usize>(VecDeque<f64>);

impl<const CAPACITY: usize> SampleWindow<CAPACITY> {
    pub fn push(&mut self, sample: f64) {
        if self.0.len() == CAPACITY {
            self.0.pop_front();
        }
        self.0.push_back(sample);
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn compute_sum(&self, transform: impl Fn(f64) -> f64) -> f64 {
        self.0.iter().copied().map(transform).sum()
    }

    /// Panics if the window is empty.
    pub fn compute_percentiles<const N: usize>(&self, percents: [usize; N]) -> [f64; N] {
        let mut sorted_samples = Vec::from(self.0.clone());
        sorted_samples.sort_unstable_by(f64::total_cmp);
        percents.map(|percent| sorted_samples[sorted_samples.len() * percent / 100])
    }
}
