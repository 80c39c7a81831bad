package gokern

import (
	"encoding/json"
	"strings"

	"gokern/gokern/internal/decoder"
	"gokern/gokern/internal/device"
	"gokern/gokern/internal/run"
)

func newDecoder(args []Arg) (any, error) { // device
	if args[0].Int == CPU {
		return decoder.New(nil), nil
	}
	gpu, err := device.Get(int(args[0].Int))
	return decoder.New(gpu), err
}

// decoderServices take an engine first.
var decoderServices = map[string]func(e *decoder.Engine, args []Arg) (any, error){
	"decoder_begin": func(e *decoder.Engine, args []Arg) (any, error) { // model, order, stream
		return e.Begin(strings.Clone(args[0].Text), args[1].Text, stream(args[2]))
	},
	"decoder_bind": func(e *decoder.Engine, args []Arg) (any, error) { // cache, workspace, scores, scratch
		return nil, e.Bind(address(args[0]), address(args[1]), address(args[2]), address(args[3]))
	},
	"decoder_poll": func(e *decoder.Engine, _ []Arg) (any, error) {
		if e.OnHost() {
			return run.Start(&e.Scope, func() (any, error) { return e.Poll() }, e.Scope.End), nil
		}
		return e.Poll()
	},
	"decoder_supply": func(e *decoder.Engine, args []Arg) (any, error) { // tokens, as JSON
		var tokens []int32
		if err := json.Unmarshal([]byte(args[0].Text), &tokens); err != nil {
			return nil, err
		}
		return e.Supply(tokens)
	},
	"decoder_end": func(e *decoder.Engine, args []Arg) (any, error) { // request
		e.End(int(args[0].Int))
		return nil, nil
	},
	"decoder_pages":   func(e *decoder.Engine, args []Arg) (any, error) { return e.Pages(int(args[0].Int)), nil },
	"decoder_close":   func(e *decoder.Engine, _ []Arg) (any, error) { return nil, e.Close() },
	"decoder_explain": explainDecoder,
}

func explainDecoder(e *decoder.Engine, args []Arg) (any, error) { // batch, length
	calls, err := e.Explain(args[0].Int, args[1].Int)
	var answer []map[string]any
	for _, c := range calls {
		launches := []LaunchInfo{}
		for _, step := range c.Steps {
			if step.Launch != nil {
				launches = append(launches, LaunchInfo{Kernel: step.Launch.Source.Name, Geometry: step.Launch.Geometry})
			} else if step.Gemm != nil {
				launches = append(launches, LaunchInfo{Kernel: "cuBLAS"})
			}
		}
		answer = append(answer, map[string]any{
			"label": c.Label, "operation": c.Op.Name, "knobs": c.Knobs, "bytes": c.Bytes, "flops": c.Flops, "launches": launches,
		})
	}
	return answer, err
}
