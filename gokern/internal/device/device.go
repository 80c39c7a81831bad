// Package device holds what the library keeps for each GPU: its context, its loaded kernels, its memory
// and the workers through which host arrays travel.
package device

import (
	"crypto/sha256"
	"sync"
	"sync/atomic"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/jit"
)

// oldestArch is Turing.
const oldestArch = 75

// Settings are what only Python can find out.
type Settings struct {
	NVRTC   []string // paths to try, best first
	Cache   string   // the folder of compiled kernels
	Profile bool     // as for [jit.Compiler]
}

// GPU is one usable device. Its context is created when something first needs it.
type GPU struct {
	Ordinal int
	driver.Properties
	Compiler jit.Compiler

	context retried[driver.Context]
	kernels sync.Map // jit.Source to *retried[driver.Function]
	modules sync.Map // a cubin's SHA-256 to *retried[driver.Module]
	whole   retried[*driver.Properties]
	memory  memory
	workers *workers

	recorder recorder
}

// gpus holds the opened GPUs by ordinal, and then the simulated ones by architecture. Every call looks here, so it is not a map.
var gpus [2 * mostGPUs]atomic.Pointer[GPU]

const mostGPUs = 256

func slotOf(ordinal int) *atomic.Pointer[GPU] {
	switch {
	case uint(ordinal) < mostGPUs:
		return &gpus[ordinal]
	case driver.Simulated(ordinal) != nil:
		return &gpus[mostGPUs+ordinal-driver.Simulators]
	}
	return new(atomic.Pointer[GPU])
}

// Open returns a GPU once it is known to be usable. Otherwise the error is of the kind NoDevice and says
// why; a later call looks again.
func Open(ordinal int, settings Settings) (*GPU, error) {
	if gpu, err := Get(ordinal); err == nil {
		return gpu, nil
	}
	version := jit.AnyDriver
	if driver.Simulated(ordinal) == nil {
		system, err := driver.Open()
		if err != nil {
			return nil, err
		}
		if version = system.Version; ordinal < 0 || ordinal >= min(system.GPUs, mostGPUs) {
			return nil, fault.New(fault.NoDevice, "there is no cuda:%d; the driver sees %d GPU(s)", ordinal, system.GPUs)
		}
	}
	properties, err := driver.Describe(ordinal)
	if err != nil {
		return nil, fault.New(fault.NoDevice, "cuda:%d cannot be used: %v; check that nvidia-smi works", ordinal, err)
	}
	if properties.Arch < oldestArch {
		return nil, fault.New(fault.NoDevice, "cuda:%d (%s) is sm_%d, but gokern needs sm_%d or later",
			ordinal, properties.Name, properties.Arch, oldestArch)
	}
	nvrtc, err := jit.Choose(settings.NVRTC, version, properties.Actual)
	if err != nil {
		return nil, err
	}
	compiler := jit.Compiler{NVRTC: nvrtc, Arch: properties.Actual, Cache: jit.Cache(settings.Cache), Profile: settings.Profile}
	compiler.Simulated = properties.Simulated
	if properties.Arch != properties.Actual {
		compiler.Imitated = properties.Arch
	}
	slotOf(ordinal).CompareAndSwap(nil, &GPU{Ordinal: ordinal, Properties: properties, Compiler: compiler, workers: newWorkers()})
	return Get(ordinal)
}

// Get returns a GPU that has been opened.
func Get(ordinal int) (*GPU, error) {
	if gpu := slotOf(ordinal).Load(); gpu != nil {
		return gpu, nil
	}
	return nil, fault.New(fault.NoDevice, "cuda:%d has not been opened", ordinal)
}

// Context returns the GPU's primary context.
func (g *GPU) Context() (driver.Context, error) {
	return g.context.get(func() (driver.Context, error) { return driver.Retain(g.Ordinal) })
}

// Do runs work in the GPU's context, as [driver.Context.Do].
func (g *GPU) Do(work func() error) error {
	context, err := g.Context()
	if err != nil {
		return err
	}
	return context.Do(work)
}

// Kernel compiles and loads a source, once. Different sources compile in parallel.
func (g *GPU) Kernel(source jit.Source) (driver.Function, error) {
	return g.kernelSlot(source).get(func() (driver.Function, error) {
		cubin, err := g.Compiler.Cubin(source)
		if err != nil {
			return driver.Function{}, err
		}
		return g.Function(cubin, source.Name, "")
	})
}

// Function returns a kernel of a cubin. A cubin is loaded once, so its kernels share their global variables.
// source is for [driver.Load].
func (g *GPU) Function(cubin []byte, symbol, source string) (function driver.Function, err error) {
	err = g.InModule(cubin, source, func(module driver.Module) (err error) {
		function, err = module.Function(symbol, g.SharedPerBlock)
		return err
	})
	return function, err
}

// InModule runs work on a cubin's module, in the GPU's context.
func (g *GPU) InModule(cubin []byte, source string, work func(driver.Module) error) error {
	slot, _ := g.modules.LoadOrStore(sha256.Sum256(cubin), new(retried[driver.Module]))
	return g.Do(func() error {
		module, err := slot.(*retried[driver.Module]).get(func() (driver.Module, error) { return driver.Load(cubin, source) })
		if err != nil {
			return err
		}
		return work(module)
	})
}

// Occupancy returns the share of a multiprocessor's warps that blocks of the given geometry can fill.
func (g *GPU) Occupancy(f driver.Function, geometry *driver.Geometry) (share float64, err error) {
	const warp = 32
	err = g.Do(func() error {
		blocks, err := f.Resident(geometry.Threads(), geometry.Shared)
		share = float64(blocks*((geometry.Threads()+warp-1)/warp)) / float64(g.ThreadsPerSM/warp)
		return err
	})
	return share, err
}

// retried is a value made at first use. A failure is not kept, since memory that ran out may come back.
type retried[T any] struct {
	mutex sync.Mutex
	value atomic.Pointer[T]
}

func (r *retried[T]) get(create func() (T, error)) (T, error) {
	if value := r.value.Load(); value != nil {
		return *value, nil
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if value := r.value.Load(); value != nil {
		return *value, nil
	}
	value, err := create()
	if err == nil {
		r.value.Store(&value)
	}
	return value, err
}
