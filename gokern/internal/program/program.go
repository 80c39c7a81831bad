// Package program plans a list of calls on fixed memory once, and runs it many times: on the CPU, in the simulator, or on a GPU
// as launches or as one CUDA graph.
package program

import (
	"cmp"
	"fmt"
	"math"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/device"
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/jit"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/run"
	"gokern/gokern/internal/tensor"
)

// Program is a list of calls. Its methods belong outside [device.GPU.Do].
type Program struct {
	GPU    *device.GPU // nil for the CPU
	Stream driver.Stream
	Knobs  Knobs

	Calls   []*Call
	Scratch int64 // the bytes that the calls share
	Err     error // the first of Add's

	loaded bool
	graph  driver.Graph
}

// Call is one call and its plan.
type Call struct {
	Label string
	Op    *ops.Op
	*run.Prepared

	variant string
	args    []ops.Arg
	data    []ops.Pointer
	out     []Array
}

// Add plans one more call, unless an earlier one has failed. An argument is an [Array], a float64, an int64, a string, or nil.
// The empty string is None too. The results follow the arguments.
func (p *Program) Add(label string, op *ops.Op, values ...any) {
	if p.Err != nil {
		return
	}
	c := &Call{Label: label, Op: op}
	for _, value := range values[:len(op.Params)] {
		arg, data := argOf(value)
		c.args, c.data = append(c.args, arg), append(c.data, data)
	}
	for _, out := range values[len(op.Params):] {
		c.out = append(c.out, out.(Array))
	}
	if err := p.prepare(c); err != nil {
		p.Err = fmt.Errorf("%s: %s: %w", label, op.Name, err)
		return
	}
	p.Calls, p.Scratch = append(p.Calls, c), max(p.Scratch, c.Scratch)
}

// AddFused is Add if [ops.Op.Serves] accepts the call, and reports whether it does.
func (p *Program) AddFused(label string, op *ops.Op, values ...any) bool {
	args := make([]ops.Arg, len(op.Params))
	for i := range args {
		args[i], _ = argOf(values[i])
	}
	if spec, err := op.Check(args); err != nil || p.GPU == nil || !op.Serves(&p.GPU.Properties, args, spec) {
		return false
	}
	p.Add(label, op, values...)
	return true
}

func argOf(value any) (ops.Arg, ops.Pointer) {
	number := func(kind ops.Kind, t tensor.DType, bits int64) (ops.Arg, ops.Pointer) {
		return ops.Arg{Kind: kind, View: ops.View{Layout: tensor.Layout{Type: t}}, Int: bits}, unsafe.Pointer(&bits)
	}
	switch value := value.(type) {
	case Array:
		return value.Arg(), value.Address.Pointer()
	case float64:
		return number(ops.Float, tensor.Float64, int64(math.Float64bits(value)))
	case int64:
		return number(ops.Int, tensor.Int64, value)
	case string:
		if value != "" {
			return ops.Arg{Kind: ops.Text, Text: value}, nil
		}
	case nil:
	default:
		panic(fmt.Sprintf("a %T is no argument", value))
	}
	return ops.Arg{}, nil
}

// prepare plans the call again for as long as that finds more of the knobs in it, since one setting may bring others.
func (p *Program) prepare(c *Call) (err error) {
	chosen := Knobs{}
	for again := true; again; c.variant = chosen.variant() {
		call := p.begin(c, p.Stream)
		c.Prepared, err = call.Prepare()
		call.Release()
		if err != nil {
			return err
		}
		again = p.Knobs.choose(chosen, c)
	}
	return nil
}

func (p *Program) begin(c *Call, stream driver.Stream) *run.Call {
	call := run.NewCall(c.Op, p.GPU, stream)
	call.Variant, call.OnHost, call.Fixed = c.variant, p.GPU == nil, true
	for i := range c.args {
		call.AddArg(&c.args[i], c.data[i])
	}
	for _, out := range c.out {
		call.AddOut(&ops.View{Layout: out.Layout}, out.Address.Pointer())
	}
	return call
}

// load compiles the kernels in parallel.
func (p *Program) load() (err error) {
	if p.loaded || p.GPU == nil {
		return nil
	}
	sources := map[jit.Source]bool{}
	for _, c := range p.Calls {
		for source := range c.Sources() {
			sources[source] = true
		}
	}
	failures := make(chan error, len(sources))
	for source := range sources {
		go func() {
			var err error
			defer func() { failures <- err }()
			defer fault.Recover(&err)
			_, err = p.GPU.Kernel(source)
		}()
	}
	for range sources {
		err = cmp.Or(err, <-failures)
	}
	p.loaded = err == nil
	return err
}

// Run queues the calls. Those on the CPU and in the simulator have ended on return, and heed the scope.
func (p *Program) Run(scratch driver.Address, scope *cpu.Scope) error {
	if err := p.load(); err != nil {
		return err
	}
	return p.runOn(p.Stream, scratch, scope)
}

func (p *Program) runOn(stream driver.Stream, scratch driver.Address, scope *cpu.Scope) error {
	launch := new(driver.Launch)
	for _, c := range p.Calls {
		scope.Check()
		call := p.begin(c, stream)
		call.Within(scope)
		left, err := call.Run(c.Prepared, scratch.Pointer(), launch)
		call.Release()
		scope.End()
		if left {
			err = launch.Run()
		}
		if err != nil {
			return fmt.Errorf("%s: %s: %w", c.Label, c.Op.Name, err)
		}
	}
	return nil
}

// Replay is Run by a graph, which the first call captures, so scratch must stay the same. A green context's stream gets no graph,
// which would run on all of the GPU.
func (p *Program) Replay(scratch driver.Address, scope *cpu.Scope) error {
	if p.GPU == nil || p.GPU.Simulated {
		return p.Run(scratch, scope)
	}
	context, err := p.GPU.Context()
	if err == nil {
		err = p.load()
	}
	if err != nil {
		return err
	}
	if context.Green(p.Stream) != 0 {
		return p.Run(scratch, scope)
	}
	return context.Do(func() (err error) {
		if p.graph == 0 {
			if p.graph, err = p.GPU.Capture(func(s driver.Stream) error { return p.runOn(s, scratch, scope) }); err != nil {
				return err
			}
		}
		return p.graph.Launch(p.Stream)
	})
}

// Release gives up the graph, even one that is still queued.
func (p *Program) Release() {
	if p.graph != 0 {
		_ = p.GPU.Do(p.graph.Destroy) // there is nobody to tell
		p.graph = 0
	}
}
