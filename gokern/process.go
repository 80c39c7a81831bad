package gokern

import (
	"runtime"
	"runtime/debug"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cufft"
	"gokern/gokern/internal/device"
	"gokern/gokern/internal/ops/fft"
	"gokern/gokern/internal/run"
)

// The services that govern what the library takes of the process.
func init() {
	services["limit_cores"] = limitCores
	services["clear_caches"] = clearCaches
	services["compile_ahead"] = func(args []Arg) (any, error) { device.SetCompileAhead(args[0].Int != 0); return nil, nil }
	services["pending_ahead"] = func([]Arg) (any, error) { return device.PendingAhead(), nil }
	services["sweep_fft_plans"] = func([]Arg) (any, error) { return cufft.Sweep() }
}

// limitCores takes GOMAXPROCS and OMP_NUM_THREADS, each zero if it is not set. The latter limits each call and not the
// runtime, so calls from several threads still run side by side.
func limitCores(args []Arg) (any, error) {
	if threads := args[0].Int; threads > 0 {
		runtime.GOMAXPROCS(int(threads))
		return nil, nil
	}
	runtime.SetDefaultGOMAXPROCS() // by the affinity mask and the cgroup, whatever the environment was at the start
	cpu.LimitWorkers(args[1].Int)
	return nil, nil
}

// clearCaches only retires cuFFT's plans, since queued work may need them. sweep_fft_plans frees them.
func clearCaches([]Arg) (any, error) {
	cufft.Retire()
	run.ClearPlans()
	fft.ClearTables()
	runtime.GC() // a sync.Pool outlasts one collection
	debug.FreeOSMemory()
	return nil, device.FreeIdleWorkers()
}
