package device

import (
	"crypto/sha256"
	"iter"
	"sync"
	"sync/atomic"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/jit"
)

// This file compiles kernels that later calls are likely to need, on background threads. They only fill the cache on disk, and
// leave the driver alone, since loading a module would disturb another thread's graph capture.

// mostCompilers bounds the memory that NVRTC takes.
const mostCompilers = 16

// mostLists bounds what a process spends whose calls keep changing in more than their length.
const mostLists = 1 << 14

var ahead struct {
	on      atomic.Bool
	pending atomic.Int64 // lists and kernels
	lists   atomic.Int64 // ever begun
	seen    sync.Map     // of foreseen
}

// foreseen is the hash of a list's key, or a source, on one GPU.
type foreseen struct {
	gpu  *GPU
	what any
}

// compilers has a place for each background compilation, and leaves a core to the caller.
var compilers = sync.OnceValue(func() chan struct{} { return make(chan struct{}, min(max(cpu.Workers()-1, 1), mostCompilers)) })

// SetCompileAhead switches [GPU.CompileAhead] on or off for the process. Off also drops the work that has not begun.
func SetCompileAhead(on bool) { ahead.on.Store(on) }

// PendingAhead is zero once the background threads are idle.
func PendingAhead() int64 { return ahead.pending.Load() }

// CompilesAhead reports whether [GPU.CompileAhead] would do anything.
func (g *GPU) CompilesAhead() bool { return ahead.on.Load() && !g.Simulated && g.Compiler.Cache != "" }

// CompileAhead returns at once, and compiles a list of kernels in the background, unless it has had one with that key.
// A failure is left for the call that needs the kernel to report.
func (g *GPU) CompileAhead(key string, sources iter.Seq[jit.Source]) {
	if ahead.lists.Load() >= mostLists {
		return
	}
	g.once(sha256.Sum256([]byte(key)), func() {
		ahead.lists.Add(1)
		for source := range sources {
			if !g.CompilesAhead() {
				return
			}
			g.once(source, func() { g.compileAhead(source) })
		}
	})
}

// detached is what the ordinal of a [GPU.Detached] has above its architecture.
const detached = 1000

// Detached returns a GPU like this one, but real if this is simulated, for which calls can only be planned and compiled.
func (g *GPU) Detached() *GPU {
	like := &GPU{Ordinal: detached + g.Arch, Properties: g.Properties, Compiler: g.Compiler}
	like.Simulated, like.Compiler.Simulated = false, false
	return like
}

// once starts work on a goroutine, the first time that it is asked for.
func (g *GPU) once(what any, work func()) {
	if _, seen := ahead.seen.LoadOrStore(foreseen{g, what}, true); seen {
		return
	}
	ahead.pending.Add(1)
	go func() {
		defer ahead.pending.Add(-1)
		defer fault.Recover(new(error))
		work()
	}()
}

// compileAhead holds the kernel's lock, so a call that needs it meanwhile waits, and does not compile it again.
func (g *GPU) compileAhead(source jit.Source) {
	compilers() <- struct{}{}
	defer func() { <-compilers() }()
	if slot := g.kernelSlot(source); g.CompilesAhead() && slot.mutex.TryLock() {
		defer slot.mutex.Unlock()
		if slot.value.Load() == nil {
			_, _ = g.Compiler.Cubin(source)
		}
	}
}

func (g *GPU) kernelSlot(source jit.Source) *retried[driver.Function] {
	slot, _ := g.kernels.LoadOrStore(source, new(retried[driver.Function]))
	return slot.(*retried[driver.Function])
}
