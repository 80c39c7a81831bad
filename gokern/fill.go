package gokern

import (
	"maps"
	"slices"
	"strings"
	"sync"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/decoder"
	"gokern/gokern/internal/device"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/jit"
	"gokern/gokern/internal/run"
)

func init() { services["fill_cache"] = fillCache }

// fillCache takes a GPU's ordinal, a model and the settings. It compiles the decoder's kernels, and answers how many there are.
// A simulated GPU stands for the real one whose limits it has.
func fillCache(args []Arg) (any, error) {
	gpu, err := device.Open(int(args[0].Int), settings(args[2:]))
	if err != nil {
		return nil, err
	}
	gpu = gpu.Detached()
	kernels, err := decoder.Kernels(gpu, strings.Clone(args[1].Text))
	if err != nil {
		return nil, err
	}
	scope := new(cpu.Scope)
	return run.Start(scope, func() (any, error) {
		distinct := map[jit.Source]bool{}
		for source := range kernels {
			distinct[source] = true
		}
		sources := slices.Collect(maps.Keys(distinct))
		return int64(len(sources)), cpu.Each(scope, new(sync.Pool), int64(len(sources)), 1, func(_ *struct{}, i int64) {
			if _, err := gpu.Compiler.Cubin(sources[i]); err != nil {
				fault.Throw(err)
			}
		})
	}, scope.End), nil
}
