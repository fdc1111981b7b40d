//! Reads CPU time and memory usage of a set of processes from `/proc`.

use std::fs;
use std::time::Duration;

/// The unit of the times in `/proc/PID/stat`.
const CLOCK_TICK: Duration = Duration::from_millis(10);

/// Sums the usage of the processes with these PIDs.
pub struct ProcessMeter(pub Vec<u32>);

impl ProcessMeter {
    /// User plus system time of all threads.
    pub fn get_cpu_time(&self) -> Duration {
        // `schedstat` is precise but omits exited threads; `stat` includes them but counts whole ticks.
        self.0.iter().map(|&pid| read_schedstat_cpu_time(pid).max(read_stat_cpu_time(pid))).sum()
    }

    /// Resident set size in bytes.
    pub fn get_memory(&self) -> u64 {
        self.0.iter().map(|&pid| read_status_bytes(pid, "VmRSS:")).sum()
    }

    /// Peak resident set size in bytes.
    pub fn get_peak_memory(&self) -> u64 {
        self.0.iter().map(|&pid| read_status_bytes(pid, "VmHWM:")).sum()
    }

    /// Checks for zombie state: `/proc/PID` stays readable until the process is reaped.
    pub fn has_exited(&self) -> bool {
        self.0.iter().all(|&pid| read_stat_fields(pid)[0] == "Z")
    }
}

pub fn compute_median(mut durations: Vec<Duration>) -> Duration {
    durations.sort();
    durations[durations.len() / 2]
}

fn read_schedstat_cpu_time(pid: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let schedstat_lines =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
    Duration::from_nanos(schedstat_lines.filter_map(|line| line.split(' ').next()?.parse::<u64>().ok()).sum())
}

fn read_stat_cpu_time(pid: u32) -> Duration {
    CLOCK_TICK * read_stat_fields(pid)[11..=12].iter().map(|ticks| ticks.parse::<u32>().unwrap()).sum()
}

/// The fields of `/proc/PID/stat` after the command name.
fn read_stat_fields(pid: u32) -> Vec<String> {
    let line = fs::read_to_string(format!("/proc/{pid}/stat")).expect("the benchmark needs Linux's /proc");
    line.rsplit_once(") ").unwrap().1.split(' ').map(str::to_owned).collect()
}

/// Returns 0 if the process has exited.
fn read_status_bytes(pid: u32, field_name: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kibibytes = status.lines().find_map(|line| line.strip_prefix(field_name)?.split_whitespace().next());
    kibibytes.map_or(0, |count| count.parse::<u64>().unwrap() * 1024)
}
