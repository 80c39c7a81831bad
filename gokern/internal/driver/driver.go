// Package driver is the CUDA driver API, bound when [Open] is first called. It alone imports
// gorgonia.org/cu. Apart from [Launch.Run], calls that need a context belong inside [Context.Do].
package driver

// #cgo LDFLAGS: -ldl
// #include "calls.h"
import "C"

import (
	"os"
	"sync"
	"unsafe"

	"gorgonia.org/cu"

	"gokern/gokern/internal/fault"
)

// oldestDriver is CUDA 12.0, the first with cuLaunchKernelEx in its present form.
const oldestDriver = 12000

// PortableCluster is the most blocks in a cluster that every whole GPU from Hopper on takes.
const PortableCluster = 8

// System is what the driver found.
type System struct {
	Version int // the newest CUDA that the driver runs, as 1000*major + 10*minor
	GPUs    int

	// Absent says that the error from Open means no driver or no GPU, rather than a GPU that cannot be used.
	Absent bool
}

// Open loads and initialises the driver, once. Its error is of the kind NoDevice and names the cure.
var Open = sync.OnceValues(func() (System, error) {
	if complaint := C.gk_bind_driver(); complaint != nil {
		return System{Absent: true}, fault.New(fault.NoDevice,
			"no NVIDIA driver was found (%s); install one for CUDA 12 or later", C.GoString(complaint))
	}
	system := System{Version: max(cu.Version(), 0)}
	C.gk_driver_version = C.int(system.Version)
	status := C.cuInit(0)
	if status == C.CUDA_SUCCESS {
		var err error
		system.GPUs, err = cu.NumDevices()
		status = statusOf(err)
	}
	switch {
	case status == C.CUDA_ERROR_NO_DEVICE, status == C.CUDA_ERROR_STUB_LIBRARY,
		status == C.CUDA_SUCCESS && system.GPUs == 0:
		system.Absent = true
		return system, fault.New(fault.NoDevice,
			"the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
	case status == C.CUDA_ERROR_NOT_INITIALIZED:
		return system, fault.New(fault.NoDevice, "the NVIDIA driver cannot start (%s); a process forked "+
			"from one that has used CUDA cannot use it: start workers with the 'spawn' method", describe(status))
	case status != C.CUDA_SUCCESS:
		return system, fault.New(fault.NoDevice,
			"the NVIDIA driver cannot start (%s); check that nvidia-smi works", describe(status))
	case system.Version < oldestDriver:
		return system, fault.New(fault.NoDevice, "the NVIDIA driver supports only CUDA %d.%d; "+
			"upgrade it to one for CUDA 12 or later", system.Version/1000, system.Version%1000/10)
	}
	return system, nil
})

// Properties are the facts about a GPU that planning and reports need.
type Properties struct {
	Name           string `json:"name"`
	Arch           int    `json:"arch"` // compute capability, as 10*major + minor
	SMs            int64  `json:"multiprocessors"`
	ThreadsPerSM   int64  `json:"threads_per_multiprocessor"`
	SharedPerBlock int64  `json:"shared_memory_per_block"` // with opt-in
	L2Bytes        int64  `json:"l2_bytes"`
	MemoryBytes    int64  `json:"memory_bytes"`
	Bandwidth      int64  `json:"peak_bytes_per_second"` // from the memory's clock and width
	Pools          bool   `json:"-"`                     // has stream-ordered allocation
	Cluster        int64  `json:"-"`                     // the most blocks in a cluster; one before Hopper
	Actual         int    `json:"-"`                     // the compute capability, even where Arch is an imitated one
	Simulated      bool   `json:"-"`
	CuBLAS         bool   `json:"-"` // dense products may default to it
}

// SharedForAtMost returns the shared memory that leaves a multiprocessor room for no more than so many blocks.
func (p *Properties) SharedForAtMost(blocks int64) int64 { return p.SharedPerBlock/(blocks+1) + 1024 }

// Describe returns a GPU's properties without creating a context on it.
func Describe(ordinal int) (Properties, error) {
	if g := Simulated(ordinal); g != nil {
		return describeSimulated(g), nil
	}
	gpu, err := cu.GetDevice(ordinal)
	attribute := func(which cu.DeviceAttribute) int64 {
		var value int
		if err == nil {
			value, err = gpu.Attribute(which)
		}
		return int64(value)
	}
	p := Properties{
		Arch:           int(10*attribute(cu.ComputeCapabilityMajor) + attribute(cu.ComputeCapabilityMinor)),
		SMs:            attribute(cu.MultiprocessorCount),
		ThreadsPerSM:   attribute(cu.MaxThreadsPerMultiprocessor),
		SharedPerBlock: attribute(C.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
		L2Bytes:        attribute(cu.L2CacheSize),
		Bandwidth:      2 * 1000 * attribute(cu.MemoryClockRate) * attribute(cu.GlobalMemoryBusWidth) / 8,
		Pools:          attribute(C.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) != 0,
	}
	if err == nil {
		p.Name, err = gpu.Name()
	}
	if err == nil {
		p.MemoryBytes, err = gpu.TotalMem()
	}
	p.Actual = p.Arch
	p.imitate(os.Getenv("GOKERN_TEST_ARCH"))
	if p.Cluster = 1; p.Arch >= 90 {
		p.Cluster = PortableCluster
	}
	return p, wrap("reading the GPU's properties", err)
}

// imitate takes on the limits of an older GPU, so that the tests can run that one's plans and kernels.
func (p *Properties) imitate(name string) {
	older, known := map[string]Properties{
		"sm_75": {Arch: 75, ThreadsPerSM: 1024, SharedPerBlock: 64 << 10},
		"sm_80": {Arch: 80, ThreadsPerSM: 2048, SharedPerBlock: 163 << 10},
		"sm_86": {Arch: 86, ThreadsPerSM: 1536, SharedPerBlock: 99 << 10},
	}[name]
	if known && older.Arch < p.Arch {
		p.Arch, p.ThreadsPerSM = older.Arch, min(p.ThreadsPerSM, older.ThreadsPerSM)
		p.SharedPerBlock = min(p.SharedPerBlock, older.SharedPerBlock)
	}
}

// handle returns the driver's handle that one of cu's one-field structs hides.
func handle[T cu.CUContext | cu.Function | cu.Event](wrapper T) C.uintptr_t {
	return *(*C.uintptr_t)(unsafe.Pointer(&wrapper))
}
