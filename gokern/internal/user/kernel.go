package user

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"gokern/gokern/internal/device"
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/sim"
)

// Kernel is a compiled kernel of a user's.
type Kernel struct {
	Name   string
	Params []Param

	symbol      string
	cubin       []byte
	ptx, file   string   // with line information, if it is for the simulator
	names       []string // of the parameters, or nil
	starts      []uint16 // of each parameter, and then the end of the last
	cooperative bool
	ownCluster  [3]int64 // its __cluster_dims__, or zeros
}

// Signature spells the kernel's name and parameters.
func (k *Kernel) Signature() string {
	words := make([]string, len(k.Params))
	for i, p := range k.Params {
		words[i] = p.String()
	}
	return k.Name + "(" + strings.Join(words, ", ") + ")"
}

// Symbol returns the kernel's name in its cubin.
func (k *Kernel) Symbol() string { return k.symbol }

// Cubin returns the machine code of the kernel's whole module.
func (k *Kernel) Cubin() []byte { return k.cubin }

// Writes reports, for each parameter, whether the kernel may write through it.
func (k *Kernel) Writes() []bool {
	writes := make([]bool, len(k.Params))
	for i, p := range k.Params {
		writes[i] = p.Pointer && !p.Const
	}
	return writes
}

// Loaded is a kernel on one GPU.
type Loaded struct {
	*Kernel
	driver.Function
	gpu     *device.GPU
	refusal error // the simulator's, which waits for a launch, since the kernel must still compile
	cluster int64 // as a [driver.Geometry] has it
}

// Same reports whether one can stand for the other.
func (k *Loaded) Same(other *Loaded) bool {
	return k.Function == other.Function && k.refusal == nil && k.cluster == other.cluster &&
		k.Signature() == other.Signature() && slices.Equal(k.names, other.names)
}

// Load puts the kernel on a GPU of the architecture that it was compiled for.
func (k *Kernel) Load(gpu *device.GPU) (*Loaded, error) {
	if gpu.Simulated {
		return k.loadSimulated(gpu), nil
	}
	function, err := gpu.Function(k.cubin, k.symbol, "")
	return &Loaded{Kernel: k, Function: function, gpu: gpu}, err
}

// Occupancy returns the share of a multiprocessor's warps that blocks of the given geometry can fill.
func (k *Loaded) Occupancy(g driver.Geometry) (float64, error) {
	if err := cmp.Or(k.refusal, k.check(&g)); err != nil {
		return 0, err
	}
	return k.gpu.Occupancy(k.Function, &g)
}

func (k *Loaded) check(g *driver.Geometry) error {
	gridLimit, blockLimit := [3]int64{ops.MaxGridX, ops.MaxGridY, ops.MaxGridY}, [3]int64{ops.MaxThreads, ops.MaxThreads, 64}
	for i := range 3 {
		if g.Grid[i] < 1 || g.Grid[i] > gridLimit[i] {
			return fault.New(fault.Value, "grid is %v, but must be from [1 1 1] to %v", g.Grid, gridLimit)
		}
		if g.Block[i] < 1 || g.Block[i] > blockLimit[i] {
			return fault.New(fault.Value, "block is %v, but must be from [1 1 1] to %v", g.Block, blockLimit)
		}
	}
	if g.Threads() > k.MaxThreads {
		return fault.New(fault.Value, "block is %v, which is %d threads, but this kernel can have at most %d",
			g.Block, g.Threads(), k.MaxThreads)
	}
	if room := k.gpu.SharedPerBlock - k.Shared; g.Shared < 0 || g.Shared > room {
		return fault.New(fault.Value, "shared_mem is %d, but must be from 0 to %d for this kernel and GPU", g.Shared, room)
	}
	return nil
}

// Launch collects the arguments of one launch. Nothing is queued unless all of them are right.
type Launch struct {
	kernel  *Loaded
	stream  driver.Stream
	others  []driver.Stream
	count   int
	written uint64
	err     error
	space   *driver.Launch
	arrays  []sim.Array // on the simulator
}

// Begin starts a launch with the given number of arguments, at most 64.
func (k *Loaded) Begin(stream driver.Stream, args int, space *driver.Launch) Launch {
	l := Launch{kernel: k, stream: stream, space: space}
	clear(space.Params()[:k.starts[len(k.Params)]]) // or padding would hold an earlier launch's bytes
	if args != len(k.Params) {
		l.err = fault.New(fault.Type, "%d arguments were given, but the kernel is %s", args, k.Signature())
	}
	return l
}

// Add appends the next argument.
func (l *Launch) Add(v *Value) {
	if l.err != nil {
		return
	}
	p := &l.kernel.Params[l.count]
	if err := p.pack(l.space.Params()[l.kernel.starts[l.count]:], v); err != nil {
		l.err = fmt.Errorf("args[%d] %w", l.count, err)
	}
	if v.Kind == ops.Array && !p.Const {
		l.written |= 1 << l.count
	}
	if v.Kind == ops.Array && v.Stream != l.stream {
		l.others = append(l.others, v.Stream)
	}
	if v.Kind == ops.Array && l.kernel.gpu.Simulated {
		l.noteArray(v)
	}
	l.count++
}

// Run queues the kernel, unless `left` says that the caller has to. It returns a bit for each array that may be written.
func (l *Launch) Run(g *driver.Geometry) (written uint64, left bool, err error) {
	k := l.kernel
	if err := cmp.Or(l.err, k.check(g)); err != nil {
		return 0, false, err
	}
	g.Cooperative, g.Cluster = k.cooperative, k.cluster
	err = k.gpu.Between(l.stream, l.others, func(context driver.Context) error {
		l.space.Set(context, k.Function, g, l.stream, k.starts...)
		if left = len(l.others) == 0; left {
			return nil
		}
		return l.space.Run()
	})
	return l.written, left, err
}
