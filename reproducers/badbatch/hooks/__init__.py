"""Every way in which badbatch hooks into torch. Importing this package registers nothing.

| Hook | Needed to | Why no other hook will do |
|---|---|---|
| `operators.intercepting` | check a call before its kernel launches | it must cost nothing on the operators that have no rule, since it runs during training |
| `operators.listening` | note a loss that is called outside the model | it must hear `cross_entropy` whole, while the guard checks the parts inside it |
| `observer.Observer` | follow values from the batch to the failing call | it needs every operator, which only a replay can afford |
| `module_calls.wrapping` | see where a step begins | a module's own hooks would be pickled and copied with it |
| `loaders.watching` | learn which samples a batch was made from | a loader does not hand on its indices, and frameworks build their own loaders |
| `feeding.replacing_batches` | choose the samples that a scan loads | the script builds its loaders itself, and a loader's sampler is fixed |
| `updates` | notice the first gradient that is not finite; keep a scan from training | frameworks call `backward` and `step` themselves |
| `redirect.Redirect` | run code that names a GPU on the device at hand | `.cuda()` and `device=` are resolved before any operator is dispatched |

`internals` holds the other calls of private torch interfaces, so that a new release of torch can
break only this package. `sites` tells the module and the line that a call comes from.
"""  # noqa: E501
