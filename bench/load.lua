-- Sends distinct calls, and checks that each answer is the right one for a call in flight.
-- Arguments: the body, with @ID@ and @REF@ to fill in; the first id; how many refs there are.

local template, refs
local threads = {}

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  template, next_id, refs = args[1], tonumber(args[2]), tonumber(args[3])
  in_flight, wrong, example = {}, 0, ""
end

function request()
  local id, ref = string.format("%d", next_id), string.format("%d", next_id % refs)
  next_id, in_flight[id] = next_id + 1, ref
  return wrk.format("POST", nil, nil, (template:gsub("@(%u+)@", { ID = id, REF = ref })))
end

function response(status, _, body)
  local id = body:match('"id":%s*(%d+)') or ""
  local ref = in_flight[id]
  in_flight[id] = nil
  local is_done = ref and body:find('"done ' .. ref .. '"', 1, true)
  if status ~= 200 or not is_done or body:find('"isError":%s*true') then
    wrong, example = wrong + 1, status .. " " .. body:sub(1, 300):gsub("%s", " ")
  end
end

function done(summary, latency)
  local thread, errors, unanswered = threads[1], summary.errors, {}
  for id in pairs(thread:get("in_flight")) do
    table.insert(unanswered, id)
  end
  print(thread:get("example"))
  print(string.format(
    '{"calls": %d, "micros": %d, "p50": %d, "p99": %d, "worst": %d, "wrong": %d, "broken": %d, '
      .. '"next_id": %d, "unanswered": [%s]}',
    summary.requests, summary.duration, latency:percentile(50), latency:percentile(99), latency.max,
    thread:get("wrong"), errors.connect + errors.read + errors.write + errors.timeout,
    thread:get("next_id"), table.concat(unanswered, ",")
  ))
end
