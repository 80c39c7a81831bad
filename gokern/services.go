package gokern

import (
	"cmp"
	"runtime"
	"runtime/cgo"
	"strings"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cublas"
	"gokern/gokern/internal/cufft"
	"gokern/gokern/internal/decoder"
	"gokern/gokern/internal/device"
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/jit"
)

// Ask runs a service: anything that Python needs of Go other than an operation. The arguments are integers
// and strings, which are borrowed. The answer is an int64, nil, a [Resource], a [Running] or a value for JSON.
func Ask(name string, args []Arg) (any, error) {
	if service, ok := services[name]; ok {
		return service(args)
	}
	if service, ok := decoderServices[name]; ok {
		return service(cgo.Handle(args[0].Int).Value().(*decoder.Engine), args[1:])
	}
	service, ok := gpuServices[name]
	if !ok {
		return nil, fault.New(fault.Internal, "there is no service %q", name)
	}
	gpu, err := device.Get(int(args[0].Int))
	if err != nil {
		return nil, err
	}
	var answer any
	err = gpu.Do(func() (err error) {
		answer, err = service(gpu, args[1:])
		return err
	})
	return answer, err
}

// Lists cross as one string, with a NUL after each item.
func items(arg Arg) []string {
	all := strings.Split(strings.Clone(arg.Text), "\x00")
	return all[:len(all)-1]
}

// settings reads the cache's folder, the NVRTC candidates and whether to profile.
func settings(args []Arg) device.Settings {
	return device.Settings{Cache: strings.Clone(args[0].Text), NVRTC: items(args[1]), Profile: args[2].Int != 0}
}

var services = map[string]func(args []Arg) (any, error){
	"kernel_names":       kernelNames,
	"kernel_templates":   kernelTemplates,
	"kernel_compile":     compileKernels,
	"kernel_occupancy":   kernelOccupancy,
	"kernel_clustered":   kernelInClusters,
	"kernel_cubin":       kernelCubin,
	"kernel_variables":   kernelVariables,
	"kernel_variable":    kernelVariable,
	"decoder_new":        newDecoder,
	"system":             system,
	"candidates":         candidates,
	"precompile":         precompile,
	"simulated_launches": func([]Arg) (any, error) { return driver.SimulatedLaunches.Load(), nil },
	"open": func(args []Arg) (any, error) { // ordinal, then the settings
		gpu, err := device.Open(int(args[0].Int), settings(args[1:]))
		if err != nil {
			return nil, err
		}
		return describeNVRTC(gpu.Compiler.NVRTC), nil
	},
	"wants_cublas": func(args []Arg) (any, error) { // ordinal
		gpu, err := device.Get(int(args[0].Int))
		return truth(err == nil && cublas.Wanted(&gpu.Properties), err)
	},
	"offer_cublas": func(args []Arg) (any, error) { // ordinal, paths to try
		gpu, err := device.Get(int(args[0].Int))
		if err == nil {
			cublas.Offer(gpu, items(args[1]))
		}
		return nil, err
	},
	"nvrtc": func(args []Arg) (any, error) { // path
		nvrtc, err := jit.OpenNVRTC(strings.Clone(args[0].Text))
		if err != nil {
			return nil, fault.New(fault.NoDevice, "%v", err)
		}
		return describeNVRTC(nvrtc), nil
	},
	"cache": func(args []Arg) (any, error) { // folder, whether to clear it first
		cache, answer := jit.Cache(strings.Clone(args[0].Text)), map[string]any{"limit": jit.CacheLimit, "problem": nil}
		var clearing, listing error
		if args[1].Int != 0 {
			clearing = cache.Clear()
		}
		answer["entries"], answer["bytes"], listing = cache.Usage()
		if err := cmp.Or(clearing, listing); err != nil {
			answer["problem"] = err.Error()
		}
		return answer, nil
	},
	"open_cufft": func(args []Arg) (any, error) { // paths to try
		return cufft.Open(items(args[0]))
	},
	"owner": func(args []Arg) (any, error) { // address; answers a GPU, or -1
		if _, err := driver.Open(); err != nil {
			return nil, err
		}
		ordinal, err := driver.Owner(address(args[0]))
		return int64(ordinal), err
	},
	"stream_gpu": func(args []Arg) (any, error) { // stream; answers a GPU, or -1
		if _, err := driver.Open(); err != nil {
			return nil, err
		}
		ordinal, err := stream(args[0]).GPU()
		return int64(ordinal), err
	},
}

func describeNVRTC(n *jit.NVRTC) any { return map[string]any{"path": n.Path, "version": n.Version} }

// system describes the machine. A missing driver is part of the answer, not an error.
func system([]Arg) (any, error) {
	found, err := driver.Open()
	gpus := []driver.Properties{}
	for ordinal := 0; ordinal < found.GPUs && err == nil; ordinal++ {
		var p driver.Properties
		if p, err = driver.Describe(ordinal); err == nil {
			gpus = append(gpus, p)
		}
	}
	answer := map[string]any{
		"go": runtime.Version(), "cores": cpu.Workers(),
		"driver": found.Version, "absent": found.Absent, "gpus": gpus, "problem": nil,
	}
	if err != nil {
		answer["problem"] = err.Error()
	}
	return answer, nil
}
