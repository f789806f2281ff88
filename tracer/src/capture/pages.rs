//! Has the kernel programs find where this kernel maps its pages, so that they can read TCP's payload.

use aya::Ebpf;
use aya::maps::{Array, MapData};
use aya::programs::{ProgramError, RawTracePoint, RawTracePointRunOptions, TestRun};
use events::stream::Coverage;

use super::probes::{explain, find, miss};

/// Each guess is one gigabyte further from a known address, so this bounds the machine's memory.
const FARTHEST: i64 = 1 << 14;

pub fn locate(ebpf: &mut Ebpf, origin: &Array<MapData, u64>, coverage: &mut Coverage) {
    match search(ebpf, origin) {
        Ok(true) => {}
        Ok(false) => {
            miss(coverage, "paged data", "this kernel's map of memory was not found".into())
        }
        Err(error) => miss(coverage, "paged data", explain(&error)),
    }
}

fn search(ebpf: &mut Ebpf, origin: &Array<MapData, u64>) -> Result<bool, ProgramError> {
    let program: &mut RawTracePoint = find(ebpf, "svctrace_pages")?;
    program.load()?;
    for distance in (0..FARTHEST).flat_map(|it| [it, -1 - it]) {
        let mut guess = RawTracePointRunOptions::new();
        guess.args[0] = distance.cast_unsigned();
        program.test_run(guess)?;
        if origin.get(&0, 0).is_ok_and(|found| found != 0) {
            return Ok(true);
        }
    }
    Ok(false)
}
