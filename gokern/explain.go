package gokern

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
)

// Explanation is a plan as gk.explain shows it.
type Explanation struct {
	Variant  ops.Variant      `json:"variant"`
	Knobs    map[string]int64 `json:"knobs"`
	Launches []LaunchInfo     `json:"launches"`
	Chunks   int64            `json:"chunks"` // of staged host arrays, whose first chunk Launches describes
	Scratch  int64            `json:"scratch"`
	Bytes    int64            `json:"bytes"`
	Flops    int64            `json:"flops"`
	Library  string           `json:"library,omitempty"` // of NVIDIA's, that does the work
}

// LaunchInfo is one launch of an Explanation.
type LaunchInfo struct {
	Kernel string `json:"kernel"`
	driver.Geometry
	Registers int64   `json:"registers"`
	Occupancy float64 `json:"occupancy"`
}

// Explain returns the call's plan without running it. Only if compile is set are its kernels compiled, to
// find their registers and occupancy.
func Explain(c *Call, compile bool) (Explanation, error) {
	p, err := c.Prepare()
	if err != nil {
		return Explanation{}, err
	}
	e := Explanation{Variant: p.Variant, Knobs: p.Knobs, Scratch: p.Scratch, Bytes: p.Bytes, Flops: p.Flops}
	steps := p.Steps
	for _, step := range p.Steps {
		if step.Staging != nil {
			e.Chunks, steps = step.Staging.Chunks, step.Staging.First.Steps
		}
	}
	for _, step := range steps {
		if step.Gemm != nil {
			e.Library = "cuBLAS"
		} else if step.FFT != nil {
			e.Library = "cuFFT"
		}
		if step.Launch == nil {
			continue
		}
		info := LaunchInfo{Kernel: step.Launch.Source.Name, Geometry: step.Launch.Geometry}
		if compile {
			function, err := c.Device.Kernel(step.Launch.Source)
			if err == nil {
				info.Registers = function.Registers
				info.Occupancy, err = c.Device.Occupancy(function, &info.Geometry)
			}
			if err != nil {
				return e, err
			}
		}
		e.Launches = append(e.Launches, info)
	}
	return e, nil
}
