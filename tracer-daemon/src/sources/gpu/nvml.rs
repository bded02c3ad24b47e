//! Reads each GPU's capacity and processes from NVML, where that is installed.
//!
//! A busy driver can take seconds to answer, so a thread of its own asks, and the latest answer is used.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use tracer_model::{DeviceUse, Pid};

use crate::system::lock;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const MAX_GPUS: u32 = 256;

#[derive(Clone, Debug, Default)]
struct GpuInfo {
    index: u32,
    uuid: String,
    capacity: u64,
    free: u64,
    processes: Vec<(Pid, u64)>,
}

fn read(nvml: &Nvml, index: u32) -> Option<GpuInfo> {
    let device = nvml.device_by_index(index).ok()?;
    let memory = device.memory_info().ok()?;
    let processes = device.running_compute_processes().unwrap_or_default().into_iter();
    let processes = processes.filter_map(|process| match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => Some((process.pid, bytes)),
        UsedGpuMemory::Unavailable => None,
    });
    let uuid = device.uuid().unwrap_or_default();
    Some(GpuInfo { index, uuid, capacity: memory.total, free: memory.free, processes: processes.collect() })
}

/// Holds NVML's latest answer. The polling thread ends when this is dropped.
#[derive(Default)]
pub(crate) struct NvmlMonitor(Option<Arc<Mutex<Vec<GpuInfo>>>>);

impl NvmlMonitor {
    pub(crate) fn has_started(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn start(&mut self) {
        let latest = Arc::downgrade(self.0.insert(Arc::default()));
        let poll = move || {
            let loaded = Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init();
            let nvml = loaded.inspect_err(|error| tracing::info!("no NVML: {error}")).ok()?;
            loop {
                let count = nvml.device_count().unwrap_or(0).min(MAX_GPUS);
                let gpus = (0..count).filter_map(|index| read(&nvml, index)).collect();
                *lock(&*latest.upgrade()?) = gpus;
                std::thread::sleep(POLL_INTERVAL);
            }
        };
        // If the thread cannot start, the trace merely lacks NVML's figures.
        let _ = std::thread::Builder::new().name("nvml".into()).spawn::<_, Option<()>>(poll);
    }

    fn gpus(&self) -> Vec<GpuInfo> {
        let Some(latest) = &self.0 else { return Vec::new() };
        lock(latest).clone()
    }

    /// The GPU that an entry of `CUDA_VISIBLE_DEVICES` names: by its number, or by the start of its UUID.
    pub(crate) fn index_of(&self, entry: &str) -> Option<u32> {
        if entry.starts_with("GPU-") {
            return Some(self.gpus().iter().find(|gpu| gpu.uuid.starts_with(entry))?.index);
        }
        entry.parse().ok().filter(|&index| index < MAX_GPUS)
    }

    /// Adds what NVML knows to the ledger's figures.
    pub(crate) fn fill_in(&self, devices: &mut Vec<DeviceUse>, is_in_job: impl Fn(Pid) -> bool) {
        let gpus = self.gpus();
        let held = |gpu: &GpuInfo| {
            let own = gpu.processes.iter().filter(|(pid, _)| is_in_job(*pid));
            own.map(|&(_, bytes)| bytes).reduce(u64::saturating_add)
        };
        let used: Vec<_> = gpus.iter().filter(|gpu| held(gpu).is_some()).collect();
        if devices.is_empty() {
            devices
                .extend(used.iter().map(|gpu| DeviceUse { device: Some(gpu.index), ..DeviceUse::default() }));
        }
        // A container renumbers its GPUs but keeps their order, so match by order among those the job uses.
        let in_order = if used.len() == devices.len() { &used[..] } else { &[] };
        for (place, device) in devices.iter_mut().enumerate() {
            let by_number = || gpus.iter().find(|gpu| Some(gpu.index) == device.device);
            let gpu = in_order.get(place).copied().or_else(by_number);
            let Some(gpu) = gpu.filter(|gpu| used.is_empty() || held(gpu).is_some()) else { continue };
            device.job_bytes = held(gpu);
            // A framework's own limit takes precedence over the GPU's capacity.
            device.capacity_bytes = device.capacity_bytes.or(Some(gpu.capacity));
            device.free_bytes = Some(device.free_bytes.unwrap_or(u64::MAX).min(gpu.free));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_on_one_gpu_gets_that_gpus_figures_under_any_number() {
        let gpu = |index, pid| GpuInfo {
            index,
            capacity: 80 + u64::from(index),
            processes: vec![(pid, 9)],
            ..GpuInfo::default()
        };
        let monitor = NvmlMonitor(Some(Arc::new(Mutex::new(vec![gpu(0, 100), gpu(1, 7)]))));
        let fill_in = |numbers: &[u32], job: Pid| {
            let mut devices = numbers
                .iter()
                .map(|&index| DeviceUse { device: Some(index), ..DeviceUse::default() })
                .collect();
            monitor.fill_in(&mut devices, |pid| pid == job);
            devices.iter().map(|used| (used.capacity_bytes, used.job_bytes)).collect::<Vec<_>>()
        };
        assert_eq!(fill_in(&[0], 7), [(Some(81), Some(9))]);
        assert_eq!(fill_in(&[], 7), [(Some(81), Some(9))]);
        assert_eq!(fill_in(&[0, 1], 7), [(None, None), (Some(81), Some(9))]);
        assert_eq!(fill_in(&[0], 8), [(Some(80), None)]);
    }
}
