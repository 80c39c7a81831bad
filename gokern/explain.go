package gokern

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/plan"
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
}

// LaunchInfo is one launch of an Explanation.
type LaunchInfo struct {
	Kernel string `json:"kernel"`
	driver.Geometry
}

// Explain returns the call's plan without running it.
func Explain(c *Call) (Explanation, error) {
	p, err := c.Prepare()
	if err != nil {
		return Explanation{}, err
	}
	e := Explanation{Variant: p.Variant, Knobs: p.Knobs, Scratch: p.Scratch, Bytes: p.Bytes, Flops: p.Flops}
	e.list(p.Plan)
	return e, nil
}

func (e *Explanation) list(p *plan.Plan) {
	for _, step := range p.Steps {
		if step.Launch != nil {
			e.Launches = append(e.Launches, LaunchInfo{step.Launch.Source.Name, step.Launch.Geometry})
		}
		if step.Staging != nil {
			e.Chunks = step.Staging.Chunks
			e.list(step.Staging.First)
		}
	}
}
