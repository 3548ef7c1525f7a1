-- wrk script: each thread cycles through the raw requests in DIRECTORY/THREAD-0, DIRECTORY/THREAD-1, ...
local threads = 0

function setup(thread)
  thread:set("id", threads)
  threads = threads + 1
end

function init(args)
  local requests, count, response_count = {}, tonumber(args[2]), 0
  for step = 0, count - 1 do
    local file = io.open(args[1] .. "/" .. id .. "-" .. step, "rb")
    requests[step] = file:read("*a")
    file:close()
  end
  request = function() return requests[response_count % count] end
  if count > 1 then -- a response callback makes wrk buffer each response
    response = function() response_count = response_count + 1 end
  end
end

function done(summary)
  local e = summary.errors
  local failed = e.connect + e.read + e.write + e.status + e.timeout
  io.write(string.format("%d %d %d %d\n", summary.requests, summary.duration, summary.bytes, failed))
end
