package gokern

import (
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"gokern/gokern/internal/device"
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/jit"
	"gokern/gokern/internal/user"
)

// loaded holds users' kernels by the number that Python knows them by. Their modules are never unloaded,
// because a captured graph may still refer to one.
var loaded struct {
	sync.Mutex // for writers
	kernels    atomic.Pointer[[]*user.Loaded]
}

// Kernel returns a user's kernel by its number.
func Kernel(number int64) (*user.Loaded, error) {
	kernels := loaded.kernels.Load()
	if kernels == nil || number < 0 || number >= int64(len(*kernels)) {
		return nil, fault.New(fault.Value, "there is no kernel number %d", number)
	}
	return (*kernels)[number], nil
}

func register(k *user.Loaded) int {
	loaded.Lock()
	defer loaded.Unlock()
	var kernels []*user.Loaded
	if old := loaded.kernels.Load(); old != nil {
		kernels = *old
	}
	if i := slices.IndexFunc(kernels, func(old *user.Loaded) bool { return old.Function == k.Function && old.Name == k.Name }); i >= 0 {
		return i
	}
	kernels = append(kernels, k)
	loaded.kernels.Store(&kernels)
	return len(kernels) - 1
}

// withoutGPU is what kernels are compiled for where no GPU is usable.
const withoutGPU = 90

// request reads what the services below begin with: a GPU or [CPU], the settings, the unit's name, text and
// options, and the toolkit's folders. The GPU is nil if there is none.
func request(args []Arg) (*device.GPU, *jit.Compiler, jit.Unit, error) {
	source := jit.Source{Name: strings.Clone(args[4].Text), Text: strings.Clone(args[5].Text)}
	unit := jit.Unit{Source: source, Options: items(args[6]), Includes: items(args[7])}
	if ordinal := int(args[0].Int); ordinal != CPU {
		gpu, err := device.Get(ordinal)
		if err != nil {
			return nil, nil, unit, err
		}
		return gpu, &gpu.Compiler, unit, nil
	}
	s := settings(args[1:])
	nvrtc, err := jit.Choose(s.NVRTC, jit.AnyDriver, withoutGPU)
	return nil, &jit.Compiler{NVRTC: nvrtc, Arch: withoutGPU, Cache: jit.Cache(s.Cache)}, unit, err
}

func kernelNames(args []Arg) (any, error) {
	_, compiler, unit, err := request(args)
	if err != nil {
		return nil, err
	}
	return user.Names(compiler, unit)
}

func kernelTemplates(args []Arg) (any, error) { return user.Templates(args[0].Text), nil }

// compileKernels takes the kernels' names after the request, and loads them if there is a GPU.
func compileKernels(args []Arg) (any, error) {
	gpu, compiler, unit, err := request(args)
	if err != nil {
		return nil, err
	}
	program, err := user.Compile(compiler, unit, items(args[8]))
	if err != nil {
		return nil, err
	}
	kernels := map[string]any{}
	for _, k := range program.Kernels {
		facts := map[string]any{"signature": k.Signature(), "writes": k.Writes()}
		if gpu != nil {
			onGPU, err := k.Load(gpu)
			if err != nil {
				return nil, err
			}
			facts["number"], facts["registers"] = register(onGPU), onGPU.Registers
		}
		kernels[k.Name] = facts
	}
	return map[string]any{"ptx": program.PTX, "log": program.Log, "kernels": kernels}, nil
}

// kernelOccupancy takes a kernel's number, a block's three sizes and its dynamic shared memory.
func kernelOccupancy(args []Arg) (any, error) {
	k, err := Kernel(args[0].Int)
	if err != nil {
		return nil, err
	}
	block := [3]int64{args[1].Int, args[2].Int, args[3].Int}
	return k.Occupancy(driver.Geometry{Grid: [3]int64{1, 1, 1}, Block: block, Shared: args[4].Int})
}
