//! A measured child process whose output is redirected to a file.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tempfile::{NamedTempFile, TempDir};

use crate::meter::ProcessMeter;

/// Killed when dropped.
pub struct ChildProcess {
    child: Child,
    log_file: NamedTempFile,
}

pub struct ResourceUsage {
    pub cpu_time: Duration,
    pub peak_memory: u64,
}

impl ChildProcess {
    pub fn start(command: &mut Command) -> ChildProcess {
        let log_file = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let open_log = || File::options().append(true).open(log_file.path()).unwrap();
        let child = command.stdin(Stdio::null()).stdout(open_log()).stderr(open_log()).spawn();
        ChildProcess {
            child: child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}")),
            log_file,
        }
    }

    pub fn get_pid(&self) -> u32 {
        self.child.id()
    }

    pub fn create_meter(&self) -> ProcessMeter {
        ProcessMeter(vec![self.get_pid()])
    }

    pub fn read_output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_file.path()).unwrap()).into_owned()
    }

    /// Blocks the thread, because tokio's timer resolution is too low for startup measurements.
    pub fn wait_for_port(&mut self, port: u16) {
        while TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err() {
            assert!(
                self.child.try_wait().unwrap().is_none(),
                "exited before opening port {port}:\n{}",
                self.read_output()
            );
            std::thread::sleep(Duration::from_micros(250));
        }
    }

    pub async fn wait_for_success(mut self) -> ResourceUsage {
        let meter = self.create_meter();
        let (mut cpu_time, mut peak_memory) = (Duration::ZERO, 0);
        while !meter.has_exited() {
            (cpu_time, peak_memory) =
                (cpu_time.max(meter.get_cpu_time()), peak_memory.max(meter.get_peak_memory()));
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        cpu_time = cpu_time.max(meter.get_cpu_time());
        assert!(self.child.wait().unwrap().success(), "process failed:\n{}", self.read_output());
        ResourceUsage { cpu_time, peak_memory }
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Uses the target directory's disk, because `/tmp` may be tmpfs, where fsync is free.
pub fn create_temp_directory() -> TempDir {
    TempDir::new_in(Path::new(env!("CARGO_TARGET_TMPDIR"))).unwrap()
}

pub fn find_free_ports<const N: usize>() -> [u16; N] {
    let listeners = [(); N].map(|()| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    listeners.map(|listener| listener.local_addr().unwrap().port())
}
