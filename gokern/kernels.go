package gokern

import (
	"encoding/json"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/device"
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/jit"
	"gokern/gokern/internal/run"
	"gokern/gokern/internal/sim"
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
	if i := slices.IndexFunc(kernels, k.Same); i >= 0 {
		return i
	}
	kernels = append(kernels, k)
	loaded.kernels.Store(&kernels)
	return len(kernels) - 1
}

// request reads what the services below begin with: a GPU, the unit's name, text and options, and the toolkit's folders.
func request(args []Arg) (*device.GPU, jit.Unit, error) {
	source := jit.Source{Name: strings.Clone(args[1].Text), Text: strings.Clone(args[2].Text)}
	gpu, err := device.Get(int(args[0].Int))
	return gpu, jit.Unit{Source: source, Options: items(args[3]), Includes: items(args[4])}, err
}

func kernelNames(args []Arg) (any, error) {
	gpu, unit, err := request(args)
	if err != nil {
		return nil, err
	}
	return user.Names(&gpu.Compiler, unit)
}

func kernelTemplates(args []Arg) (any, error) { return user.Templates(args[0].Text), nil }

// compileKernels takes the kernels' names after the request, and loads them.
func compileKernels(args []Arg) (any, error) {
	gpu, unit, err := request(args)
	if err != nil {
		return nil, err
	}
	program, err := user.Compile(&gpu.Compiler, unit, items(args[5]))
	if err != nil {
		return nil, err
	}
	kernels := map[string]any{}
	for _, k := range program.Kernels {
		onGPU, err := k.Load(gpu)
		if err != nil {
			return nil, err
		}
		kernels[k.Name] = map[string]any{
			"signature": k.Signature(), "symbol": k.Symbol(), "writes": k.Writes(), "number": register(onGPU), "registers": onGPU.Registers,
		}
	}
	return map[string]any{"ptx": program.PTX, "log": program.Log, "kernels": kernels}, nil
}

// Simulate begins a launch on a simulated GPU. Its answer is the findings.
func Simulate(l user.Launch, g Geometry, request string) (*Running, error) {
	scope := new(cpu.Scope)
	work, err := l.Simulation(g, request, scope.Check)
	if err != nil {
		return nil, err
	}
	return run.Start(scope, work, func() {}), nil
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

// kernelInClusters takes a kernel's number and a cluster's three sizes, and answers the number to launch in its place.
func kernelInClusters(args []Arg) (any, error) {
	k, err := Kernel(args[0].Int)
	if err == nil {
		k, err = k.InClusters([3]int64{args[1].Int, args[2].Int, args[3].Int})
	}
	if err != nil {
		return nil, err
	}
	return int64(register(k)), nil
}

func kernelCubin(args []Arg) (any, error) {
	k, err := Kernel(args[0].Int)
	if err != nil {
		return nil, err
	}
	return k.Cubin(), nil
}

func kernelVariables(args []Arg) (any, error) { return user.Variables(args[0].Text), nil }

// kernelVariable takes a kernel's number, and a variable's name and symbol, after the request.
func kernelVariable(args []Arg) (any, error) {
	_, unit, err := request(args)
	if err != nil {
		return nil, err
	}
	k, err := Kernel(args[5].Int)
	if err != nil {
		return nil, err
	}
	return k.Variable(unit, args[6].Text, args[7].Text)
}

// encodeTensorMap takes the map's fields in JSON.
func encodeTensorMap(gpu *device.GPU, args []Arg) (any, error) {
	if gpu.Arch < 90 {
		return nil, fault.New(fault.Value, "a tensor map needs sm_90 or later, and the GPU is sm_%d", gpu.Arch)
	}
	var m sim.TensorMap
	if err := json.Unmarshal([]byte(args[0].Text), &m); err != nil {
		return nil, err
	}
	return driver.EncodeTiled(m)
}
